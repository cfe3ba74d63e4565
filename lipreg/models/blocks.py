"""The pieces that the architectures are assembled from."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import nn

from lipreg.checks import number, whole_number

_BATCH_NORMS = {nn.Linear: nn.BatchNorm1d, nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d}


def hidden_layer(
    layer: nn.Linear | nn.Conv1d | nn.Conv2d, batch_norm: bool, activation: Callable[[], nn.Module] = nn.ReLU
) -> list[nn.Module]:
    """Follow ``layer`` with BatchNorm, if asked for, and the activation."""
    norm = [_BATCH_NORMS[type(layer)](len(layer.weight))] if batch_norm else []
    return [layer, *norm, activation()]


def dropout_layer(rate: float) -> list[nn.Module]:
    """Return a dropout layer, or nothing at rate 0."""
    rate = number("dropout, the share of units dropped,", rate, zero=True, below=1)
    return [nn.Dropout(rate)] if rate else []


def dense_layers(
    widths: Sequence[int],
    num_classes: int | None,
    dropout: float,
    batch_norm: bool,
    activation: Callable[[], nn.Module] = nn.ReLU,
) -> list[nn.Module]:
    """Chain dense layers from ``widths[0]`` inputs to the outputs, with dropout after each hidden layer."""
    widths = [whole_number("A layer's width", width) for width in widths]
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [*hidden_layer(nn.Linear(inputs, outputs), batch_norm, activation), *dropout_layer(dropout)]
    return [*layers, output_layer(widths[-1], num_classes)]


def output_layer(inputs: int, num_classes: int | None) -> nn.Linear:
    """Return the layer that gives one logit a class, or one number for a continuous target."""
    if num_classes is None:
        return nn.Linear(inputs, 1)
    return nn.Linear(inputs, whole_number("num_classes, unless None for a continuous target,", num_classes, least=2))


def last_dense_layer(network: nn.Module) -> nn.Linear | None:
    """The network's head: the ``Linear`` layer that it registered last."""
    return next((module for module in reversed(list(network.modules())) if isinstance(module, nn.Linear)), None)


def image_shape(input_shape: Sequence[int], smallest: int = 1) -> tuple[int, int, int]:
    """Check that ``input_shape`` is that of an image with sides of at least ``smallest`` pixels."""
    if len(input_shape) != 3 or min(input_shape[1:]) < smallest:
        raise ValueError(
            f"This architecture takes images of shape (channels, height, width), at least {smallest}x{smallest}, "
            f"got {tuple(input_shape)}. MLP and ShallowConvNet take any shape."
        )
    channels, height, width = input_shape
    return channels, height, width


def initialize_for_relu(network: nn.Module) -> None:
    """Use He's initialization on convolutions: under torch's default the signal dies out in a deep stack."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)
