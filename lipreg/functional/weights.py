"""The norms of each layer, from which the complexity measures are made."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from lipreg.functional._tensors import precise, sum_of_squares
from lipreg.layers import Layer, Selectors, all_layers, evaluating, find_layers, left_out, sized_operators
from lipreg.norms import Operator, estimate_l2

# Layers are measured in groups of about this many entries. A group shares its Lanczos calls, and the limit keeps a
# sharded model from being gathered whole.
_AT_ONCE = 2**24


@dataclass(frozen=True)
class WeightNorms:
    """Vectors with one entry per layer. BatchNorm counts as the diagonal matrix of its gains.

    Attributes:
        names: The layers' names.
        l1: The l1 operator norm.
        l2: A close estimate of the l2 operator norm, from below. For a convolution of unknown input size it is the
            upper bound that holds for every size.
        linf: The l-infinity operator norm, which is the largest l1 norm of one unit's incoming weights.
        l1_2: The l2 norm, over the units, of those l1 norms.
        frobenius: The l2 norm of all entries of the matrix or kernel.
        width: The number of output units or channels.
    """

    names: list[str]
    l1: Tensor
    l2: Tensor
    linf: Tensor
    l1_2: Tensor
    frobenius: Tensor
    width: Tensor


def weight_norms(model: nn.Module, example_input: Any = None, layers: Selectors | None = None) -> WeightNorms:
    """Measure the model's layers, on their device and in float32 or better.

    Args:
        model: Any module. It is left as it was.
        example_input: A batch, or a tuple or mapping of arguments, that gives each convolution its input size.
        layers: The layers to measure. By default all but embeddings and the gains of LayerNorm and its kin, and a
            warning names the weights that are left out.

    Examples:
        >>> layer = nn.Linear(2, 2)
        >>> layer.weight.data = torch.tensor([[3.0, 0.0], [0.0, -4.0]])
        >>> norms = weight_norms(layer)
        >>> round(norms.l2.item(), 3), norms.frobenius.item()
        (4.0, 5.0)
    """
    selected = select_layers(model, model, layers)
    warn_of_omissions("weight_norms", model, selected, layers)
    return measure_layers(model, selected, example_input)


def select_layers(model: nn.Module, network: nn.Module, layers: Selectors | None) -> list[Layer]:
    """The selected, measurable layers of a submodule, under the names that they have in `model`."""
    members = set(network.modules())
    found = [layer for layer in find_layers(model, layers) if members.intersection(layer.users)]
    refused = _refusals(found)
    if len(found) == len(refused):
        reason = "it has no dense, convolution, recurrent, attention or BatchNorm layer"
        reason = next(iter(refused.values()), reason + (" that `layers` selects" if layers else ""))
        raise ValueError(f"There is nothing to measure in {type(network).__name__}: {reason}.")
    return [layer for layer in found if layer.name not in refused]


def omissions(network: nn.Module, selected: Sequence[Layer]) -> str:
    """The names of the network's weights that are not selected, and why each is left out."""
    measured, known = {(layer.module, layer.attribute, layer.third) for layer in selected}, all_layers(network)
    kept = [layer for layer in known if (layer.module, layer.attribute, layer.third) in measured]
    return left_out(network, kept, _refusals(known))


def warn_of_omissions(name: str, network: nn.Module, selected: Sequence[Layer], layers: Selectors | None) -> None:
    """Warn that the function called `name` leaves weights out, unless its caller chose the `layers`."""
    if layers is None and (others := omissions(network, selected)):
        warnings.warn(f"{name} leaves out of the layers' norms: {others}.", stacklevel=3)


def _refusals(layers: Sequence[Layer]) -> dict[str, str]:
    """The names of the layers that have no real matrix to measure, such as complex ones, each with the reason."""
    reasons = {}
    for layer in layers:
        if obstacle := layer.obstacle():  # only these are read, since reading a sharded weight gathers it
            try:
                with evaluating(layer.module):
                    _ = layer.weight
            except TypeError:
                reasons[layer.name] = obstacle
    return reasons


def measure_layers(model: nn.Module, layers: Sequence[Layer], example_input: Any) -> WeightNorms:
    """`weight_norms` for layers that have been found already."""
    has_convolutions = any(layer.operator.spatial_axes for layer in layers)
    operators = sized_operators(model, layers, example_input if has_convolutions else None)
    rows: list[Tensor] = []
    held: list[tuple[Operator, Tensor]] = []
    size = 0
    with evaluating(model):  # in training mode, reading a parametrized weight can change it
        for layer, operator in zip(layers, operators, strict=True):
            weight = layer.applied_weight
            held.append((operator, weight))
            size += weight.numel()
            if size >= _AT_ONCE or layer is layers[-1]:
                group, weights = zip(*held, strict=True)
                rows += map(_row, group, weights, estimate_l2(group, weights))
                held, size = [], 0
    table = torch.stack([row.to(rows[0].device) for row in rows])
    return WeightNorms([layer.name for layer in layers], *table.unbind(1))


def euclidean_norm(tensor: Tensor) -> Tensor:
    """The l2 norm of all entries, in float32 or better, also where their squares would overflow or vanish."""
    values = precise(tensor)
    scale = vector_norm(values, inf)
    return torch.where((scale > 0) & (scale < inf), scale * sum_of_squares(values / scale).sqrt(), scale)


def _row(operator: Operator, weight: Tensor, l2: Tensor) -> Tensor:
    units = operator.line_norms(weight, inf)
    frobenius = euclidean_norm(units if operator.is_diagonal else weight)
    l1, width = operator.line_norms(weight, 1).max(), units.new_full((), units.numel())
    return torch.stack([l1, l2.to(units), units.max(), euclidean_norm(units), frobenius, width])
