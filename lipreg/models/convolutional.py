"""Convolutional networks without residual connections."""

import math
from collections.abc import Sequence
from typing import ClassVar, Unpack

from torch import nn

from lipreg.models.base import Architecture, TrainingOptions
from lipreg.models.blocks import dense_layers, dropout_layer, hidden_layer, image_shape, initialize_for_relu

_CONVOLUTION_DROPOUT = 0.4  # as a share of the dense layers' rate: Gouk's 0.2 beside 0.5


class PooledCNN(Architecture):
    """Groups of convolutions, each followed by max-pooling, then dense layers.

    Args:
        input_shape: ``(channels, height, width)``.
        num_classes: The number of classes, or None for a continuous target.
        dropout: The rate before dense layers. Convolutions but the first get 0.4 times that, so 0.5 is Gouk's setting.
        batch_norm: Whether each hidden layer has BatchNorm.
        temperature: The loss sees ``logits / temperature``.
        **options: The optimizer, the schedule and the penalties: see `TrainingOptions`.
    """

    kernel_size: ClassVar[int] = 3
    groups: ClassVar[Sequence[Sequence[int]]]
    dense: ClassVar[Sequence[int]] = (512, 512)
    lr = 1e-4
    prefers_channels_last = True

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int | None,
        dropout: float = 0.0,
        batch_norm: bool = False,
        *,
        temperature: float = 1.0,
        **options: Unpack[TrainingOptions],
    ) -> None:
        shrinkage = 2 ** len(self.groups)
        channels, height, width = image_shape(input_shape, smallest=shrinkage)
        layers: list[nn.Module] = []
        for group in self.groups:
            for filters in group:
                layers += dropout_layer(_CONVOLUTION_DROPOUT * dropout) if layers else []
                convolution = nn.Conv2d(channels, filters, self.kernel_size, padding=self.kernel_size // 2)
                layers += hidden_layer(convolution, batch_norm)
                channels = filters
            layers.insert(-1, nn.MaxPool2d(2))  # it commutes with the ReLU, which then has a quarter of the work
        features = channels * (height // shrinkage) * (width // shrinkage)
        head = dense_layers((features, *self.dense), num_classes, dropout, batch_norm)
        network = nn.Sequential(*layers, nn.Flatten(), *dropout_layer(dropout), *head)
        initialize_for_relu(network)
        super().__init__(network, input_shape, num_classes, temperature, **options)


class PlainCNN(PooledCNN):
    """Gouk's "plain" CIFAR-10 network: 5x5x64, pool, 5x5x128, pool, dense 128.

    The paper omits the sizes; these are from the author's nearest published network. Trains with Adam at 1e-4, a
    tenth of it after epoch 100 and again after 120 (of 140).
    """

    kernel_size = 5
    groups = ((64,), (128,))
    dense = (128,)
    milestones = (100, 120)


class VGG19(PooledCNN):
    """VGG19 for 32x32 images: sixteen 3x3 convolutions in five groups, dense 512, 512.

    Trains with Adam at 1e-4, a tenth of it after epoch 100 and again after 120 (of 140).
    """

    groups = ((64,) * 2, (128,) * 2, (256,) * 4, (512,) * 4, (512,) * 4)
    milestones = (100, 120)


class SVHNNet(PooledCNN):
    """Gouk's SVHN network: pairs of 3x3 convolutions with 64, 128, 192 and 256 filters, dense 512, 512.

    Trains with Adam at 1e-4, a tenth of it after epoch 15 (of 17).
    """

    groups = ((64,) * 2, (128,) * 2, (192,) * 2, (256,) * 2)
    milestones = (15,)


class ShallowConvNet(Architecture):
    """Sharma's shallow network: convolutions with 30 and 20 filters, then ``floor((d - 1) / 2)`` dense units.

    The paper gives no kernel sizes. Images get 5x5 kernels with stride 2. Any other input is read as one row of its
    ``d`` features, with kernels of 3. The dense layer has at least two units. Trains with Adam at 1e-3.

    Args:
        input_shape: ``(channels, height, width)``, or any other shape for a row of features.
        num_classes: The number of classes, or None for a continuous target.
        dropout: The share of each hidden layer's units that is dropped in training.
        batch_norm: Whether each hidden layer has BatchNorm.
        temperature: The loss sees ``logits / temperature``.
        **options: The optimizer, the schedule and the penalties: see `TrainingOptions`.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int | None,
        dropout: float = 0.0,
        batch_norm: bool = True,
        *,
        temperature: float = 1.0,
        **options: Unpack[TrainingOptions],
    ) -> None:
        features = math.prod(input_shape)
        layers: list[nn.Module]
        convolutions: Sequence[nn.Conv1d | nn.Conv2d]
        if len(input_shape) == 3:
            channels, height, width = input_shape
            layers, positions = [], math.ceil(height / 4) * math.ceil(width / 4)
            convolutions = nn.Conv2d(channels, 30, 5, stride=2, padding=2), nn.Conv2d(30, 20, 5, stride=2, padding=2)
        else:
            layers, positions = [nn.Flatten(), nn.Unflatten(1, (1, features))], features
            convolutions = nn.Conv1d(1, 30, 3, padding=1), nn.Conv1d(30, 20, 3, padding=1)
        for convolution in convolutions:
            layers += [*hidden_layer(convolution, batch_norm), *dropout_layer(dropout)]
        head = dense_layers((20 * positions, max(2, (features - 1) // 2)), num_classes, dropout, batch_norm)
        super().__init__(nn.Sequential(*layers, nn.Flatten(), *head), input_shape, num_classes, temperature, **options)
