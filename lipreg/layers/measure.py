"""Operator norms of a layer and of a model's layers."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lipreg.checks import abridged
from lipreg.norms import Order, as_order, at_least_single, rounded_up

from .applied import with_own_padding
from .coverage import left_out
from .finding import all_layers, find_layers
from .selectors import Selectors
from .sizes import evaluating, sized_operators


def operator_norm(layer: nn.Module, p: Order, input_shape: Sequence[int] | None = None) -> Tensor:
    """The layer's Lipschitz constant ``max ||A x||_p / ||x||_p``, or an upper bound on it.

    It is exact for dense and BatchNorm layers. A convolution's l1 and l-infinity norms are exact at stride 1 with zero
    padding, once the input is as large as the kernel's reach on both sides.

    Args:
        layer: A dense layer, an embedding, a convolution or its transpose, or BatchNorm, which is taken in eval mode.
        p: ``1``, ``2`` or ``"inf"``.
        input_shape: The input's shape without the batch axis. Without it, the value holds for every input size.

    Returns:
        A 0-d tensor, in float32 or the layer's float64, with no gradient.

    Examples:
        >>> import torch
        >>> layer = nn.Linear(2, 2)
        >>> layer.weight.data = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
        >>> operator_norm(layer, 1), operator_norm(layer, "inf")
        (tensor(6.), tensor(7.))
    """
    if not isinstance(layer, nn.Module):
        raise TypeError(f"operator_norm takes a layer, such as nn.Linear, got {type(layer).__name__}.")
    found = [each for each in all_layers(layer) if not (each.optional and each.operator.is_diagonal)]
    if len(found) != 1 or found[0].module is not layer:
        raise TypeError(
            f"{type(layer).__name__} is not one linear operator. operator_norm takes a Linear layer, a convolution or "
            "a BatchNorm layer with running statistics."
            + (f" layer_norms measures its parts: {abridged(each.name for each in found)}." if found else "")
        )
    operator = found[0].operator
    if input_shape is not None:
        operator = operator.at(with_own_padding(layer, input_shape))
    with evaluating(layer):  # in training mode, reading a parametrized weight can change it
        weight = found[0].applied_weight
    return rounded_up(operator.norm(weight, p), at_least_single(weight.dtype)).to(weight.device)


def layer_norms(
    model: nn.Module, p: Order, example_input: Any = None, *, layers: Selectors | None = None
) -> dict[str, float]:
    """The `operator_norm` of every dense, convolution, recurrent, attention and BatchNorm weight, by name.

    The result can be passed as the ``bound`` of a projection. Unless ``layers`` is given, a warning names the weights
    that it leaves out.

    Args:
        model: Any module. It is left as it was.
        p: ``1``, ``2`` or ``"inf"``.
        example_input: A batch, or a tuple or mapping of arguments, that gives each convolution its input size.
        layers: The layers to measure, selected as for the constraints.

    Examples:
        >>> list(layer_norms(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), "inf"))
        ['0', '2']
    """
    order, found = as_order(p), find_layers(model, layers)
    if layers is None and (others := left_out(model, found)):
        warnings.warn(f"layer_norms leaves out: {others}.", stacklevel=2)
    operators = sized_operators(model, found, example_input)
    with evaluating(model):
        return {
            layer.name: operator.norm(layer.applied_weight, order).item()
            for layer, operator in zip(found, operators, strict=True)
        }
