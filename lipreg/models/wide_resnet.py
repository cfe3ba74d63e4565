"""The wide residual network of Zagoruyko and Komodakis (2016)."""

from collections.abc import Sequence
from typing import Unpack

from torch import Tensor, nn

from lipreg.models.base import Architecture, TrainingOptions
from lipreg.models.blocks import dropout_layer, image_shape, initialize_for_relu, output_layer


def _preactivation(channels: int, batch_norm: bool) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU()] if batch_norm else [nn.ReLU()]


class ResidualBlock(nn.Module):
    """Two pre-activated 3x3 convolutions with dropout between them, added to the input or its 1x1 projection."""

    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.activate = nn.Sequential(*_preactivation(inputs, batch_norm))
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=not batch_norm),
            *_preactivation(outputs, batch_norm),
            *dropout_layer(dropout),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=not batch_norm),
        )
        self.shortcut = None if (inputs, stride) == (outputs, 1) else nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.residual(activated) + (x if self.shortcut is None else self.shortcut(activated))


class WideResNet(Architecture):
    """WRN-``depth``-``width``. Gouk uses 16-4 and 16-8, Sharma 28-10.

    Trains as in Gouk's paper: Nesterov SGD at 0.1 with weight decay 1e-4, a fifth of the rate after epochs 60, 120
    and 160 (of 200).

    Args:
        input_shape: ``(channels, height, width)``.
        num_classes: The number of classes, or None for a continuous target.
        depth: ``6 n + 4``, for ``n`` blocks in each of the three stages.
        width: The stages have 16, 32 and 64 times this many channels.
        dropout: The rate between a block's two convolutions.
        batch_norm: Whether BatchNorm precedes each activation.
        temperature: The loss sees ``logits / temperature``.
        **options: The optimizer, the schedule and the penalties: see `TrainingOptions`.
    """

    optimizer = "sgd"
    lr = 0.1
    weight_decay = 1e-4
    milestones = (60, 120, 160)
    gamma = 0.2
    prefers_channels_last = True

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int | None,
        depth: int = 16,
        width: int = 4,
        dropout: float = 0.0,
        batch_norm: bool = True,
        *,
        temperature: float = 1.0,
        **options: Unpack[TrainingOptions],
    ) -> None:
        if depth < 10 or depth % 6 != 4 or width < 1:
            raise ValueError(f"depth must be one of 10, 16, 22, 28, ... and width 1 or more, got {depth} and {width}.")
        channels = 16
        layers: list[nn.Module] = [nn.Conv2d(image_shape(input_shape)[0], channels, 3, padding=1, bias=False)]
        for stage, filters in enumerate((16 * width, 32 * width, 64 * width)):
            for block in range((depth - 4) // 6):
                stride = 2 if stage > 0 and block == 0 else 1
                layers.append(ResidualBlock(channels, filters, stride, dropout, batch_norm))
                channels = filters
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), output_layer(channels, num_classes)
        network = nn.Sequential(*layers, *_preactivation(channels, batch_norm), *head)
        initialize_for_relu(network)
        super().__init__(network, input_shape, num_classes, temperature, **options)
