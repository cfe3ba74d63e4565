"""The norms of each layer, from which the complexity measures are made."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from lipreg.functional._tensors import precise, sum_of_squares
from lipreg.layers import Layer, Selectors, evaluating, find_layers, sized_operators
from lipreg.norms import Convolution, Dense, Estimate, Gain, Operator, VectorOperator, refine

_LANCZOS_STEPS = 32
_AT_ONCE = 2**24  # weights that are held together: layers share calls, but a sharded model is never gathered whole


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
        layers: The layers to measure. By default all that have an operator norm.

    Example:
        >>> layer = nn.Linear(2, 2)
        >>> layer.weight.data = torch.tensor([[3.0, 0.0], [0.0, -4.0]])
        >>> norms = weight_norms(layer)
        >>> round(norms.l2.item(), 3), norms.frobenius.item()
        (4.0, 5.0)
    """
    return measure_layers(model, select_layers(model, model, layers), example_input)


def select_layers(model: nn.Module, part: nn.Module, layers: Selectors | None) -> list[Layer]:
    """The selected layers within a part of the model, under the names that they have in the whole."""
    members = set(part.modules())
    found = [layer for layer in find_layers(model, layers) if members.intersection(layer.users)]
    if not found:
        raise ValueError(
            f"There is nothing to measure in {type(part).__name__}: it has no dense, convolution, recurrent, attention "
            f"or BatchNorm layer{' that `layers` selects' if layers else ''}."
        )
    return found


def measure_layers(model: nn.Module, layers: Sequence[Layer], example_input: Any) -> WeightNorms:
    """`weight_norms` for layers that have been found already."""
    has_convolutions = any(isinstance(layer.operator, Convolution) for layer in layers)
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
                rows += [_row(*pair, l2) for pair, l2 in zip(held, _l2_norms(held), strict=True)]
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
    frobenius = euclidean_norm(units if isinstance(operator, Gain) else weight)
    l1, width = operator.line_norms(weight, 1).max(), units.new_full((), units.numel())
    return torch.stack([l1, l2.to(units), units.max(), euclidean_norm(units), frobenius, width])


def _l2_norms(layers: list[tuple[Operator, Tensor]]) -> list[Tensor]:
    """Each estimate starts afresh, so a value depends on the weights alone and not on what was measured before."""
    norms = {}
    groups: dict[object, list[tuple[int, VectorOperator, Tensor]]] = defaultdict(list)
    for index, (operator, weight) in enumerate(layers):
        match operator:
            case Convolution(size=tuple()):
                groups[weight.device, weight.dtype].append((index, operator.capped(), weight))
            case Dense():
                groups[weight.device, weight.dtype].append((index, operator, weight))
            case _:
                norms[index] = operator.norm(weight, 2)
    for group in groups.values():
        indices, operators, weights = zip(*group, strict=True)
        estimates = list(map(Estimate.start, operators, weights))
        norms.update(zip(indices, refine(estimates, weights, _LANCZOS_STEPS), strict=True))
    return [norms[index] for index in range(len(layers))]
