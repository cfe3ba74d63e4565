"""A convolutional network whose hidden layers can all be exactly orthogonal."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Unpack

from torch import nn

from lipreg.checks import whole_number
from lipreg.models.activations import HalfAbs
from lipreg.models.base import Architecture, TrainingOptions
from lipreg.models.blocks import dense_layers, dropout_layer, hidden_layer, image_shape
from lipreg.models.centering import Center

_MOST_ENLARGEMENT = 16  # padding may make the image this many times as long as its longer side


class PatchCNN(Architecture):
    """A network for certified training on images.

    No two patches of a convolution overlap, so each convolution is one matrix applied to every patch, and
    ``method="orthogonal"`` can hold all its singular values at 1. Constrain ``"network.body.*"``, which is everything
    but the last layer. The input is centred, and padded with zeros to a whole number of patches.

    Args:
        input_shape: ``(channels, height, width)``.
        num_classes: The number of classes, or None for a continuous target.
        stages: For each stage, ``(patch, filters, depth)``: a convolution whose kernel and stride are ``patch``, and
            then ``depth`` 1x1 convolutions. The patches' product may be at most 16 times the image's longer side.
        hidden: The width of each dense layer after them.
        dropout: The share of each hidden layer's units that is dropped in training.
        batch_norm: Whether each hidden layer has BatchNorm, which is not orthogonal.
        temperature: The loss sees ``logits / temperature``. With a ``radius``, it is that of `margin_loss`.
        **options: The optimizer, the schedule, the ``radius`` to train for and the penalties: see `TrainingOptions`.

    Examples:
        >>> model = PatchCNN((1, 28, 28), 10, stages=[(4, 16, 1), (2, 32, 0)], hidden=[32], radius=1.0)
        >>> model(model.example_input_array).shape
        torch.Size([2, 10])
    """

    prefers_channels_last = True

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int | None,
        stages: Sequence[Sequence[int]] = ((4, 96, 1), (2, 128, 0), (2, 256, 0)),
        hidden: Sequence[int] = (256,),
        dropout: float = 0.0,
        batch_norm: bool = False,
        *,
        temperature: float = 1.0,
        **options: Unpack[TrainingOptions],
    ) -> None:
        channels, height, width = image_shape(input_shape)
        stages = [_stage(stage) for stage in stages]
        shrinkage = math.prod(patch for patch, _, _ in stages)
        if shrinkage > _MOST_ENLARGEMENT * max(height, width):
            raise ValueError(
                f"The stages' patches together span {shrinkage} pixels a side, so a {height}x{width} image would be "
                "nearly all padding. Use fewer stages or smaller patches."
            )
        convolutions: list[nn.Module] = []
        for patch, filters, depth in stages:
            for size in (patch, *[1] * depth):
                convolutions += hidden_layer(nn.Conv2d(channels, filters, size, stride=size), batch_norm, HalfAbs)
                convolutions += dropout_layer(dropout)
                channels = filters
        rows, columns = math.ceil(height / shrinkage), math.ceil(width / shrinkage)
        margins = (0, columns * shrinkage - width, 0, rows * shrinkage - height)
        *dense, head = dense_layers((channels * rows * columns, *hidden), num_classes, dropout, batch_norm, HalfAbs)
        padding = nn.ZeroPad2d(margins) if any(margins) else nn.Identity()
        body = nn.Sequential(Center(input_shape), padding, *convolutions, nn.Flatten(), *dense)
        for layer in body:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.get_parameter("bias"))
        network = nn.Sequential(OrderedDict(body=body, head=head))
        super().__init__(network, input_shape, num_classes, temperature, **options)


def _stage(stage: Sequence[int]) -> tuple[int, int, int]:
    if not isinstance(stage, Sequence) or len(stage) != 3:
        raise ValueError(f"Each stage is (patch, filters, depth), got {stage!r}.")
    patch, filters, depth = stage
    return whole_number("patch", patch), whole_number("filters", filters), whole_number("depth", depth, least=0)
