"""The multi-layer perceptron."""

import math
from collections.abc import Callable, Sequence
from typing import Unpack

from torch import nn

from lipreg.checks import one_of
from lipreg.models.activations import GroupSort
from lipreg.models.base import Architecture, TrainingOptions
from lipreg.models.blocks import dense_layers
from lipreg.models.centering import Center

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "groupsort": GroupSort,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
}


class MLP(Architecture):
    """Dense layers on the flattened input. Gouk's 2K, 4K and 8K networks are ``hidden=(2048, 2048)`` and so on.

    Args:
        input_shape: The shape of one sample.
        num_classes: The number of classes, or None for a continuous target.
        hidden: The width of each hidden layer.
        dropout: The share of each hidden layer's units that is dropped in training.
        batch_norm: Whether each hidden layer has BatchNorm.
        activation: ``"relu"``, ``"groupsort"``, ``"gelu"`` or ``"tanh"``.
        center: Whether the inputs lose their training mean first. See `Center`.
        temperature: The loss sees ``logits / temperature``.
        **options: The optimizer, the schedule and the penalties: see `TrainingOptions`.

    Examples:
        >>> model = MLP((1, 28, 28), 10, hidden=(32,), darc1_weight=1e-3)
        >>> model(model.example_input_array).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int | None,
        hidden: Sequence[int] = (256, 256),
        dropout: float = 0.0,
        batch_norm: bool = False,
        *,
        activation: str = "relu",
        center: bool = False,
        temperature: float = 1.0,
        **options: Unpack[TrainingOptions],
    ) -> None:
        one_of("activation", activation, _ACTIVATIONS)
        widths = (math.prod(input_shape), *hidden)
        layers = dense_layers(widths, num_classes, dropout, batch_norm, _ACTIVATIONS[activation])
        # One module either way, so that the dense layers keep their names.
        front = nn.Sequential(nn.Flatten(), Center(widths[0])) if center else nn.Flatten()
        super().__init__(nn.Sequential(front, *layers), input_shape, num_classes, temperature, **options)
