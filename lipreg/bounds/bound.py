"""The Lipschitz constant of a whole model, from above and below."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from lipreg.bounds.inspection import inspecting, prepared
from lipreg.bounds.lower import largest_jacobian_norm
from lipreg.bounds.network import Network
from lipreg.bounds.steps import Input, Rearrangement
from lipreg.bounds.trace import Trace
from lipreg.feeding import Call
from lipreg.norms import Order, as_order


class LayerBound(NamedTuple):
    """One row of a `LipschitzBound`.

    Attributes:
        name: The dotted name of the module that ran the operation.
        operation: The operation's name in ATen.
        norm: A bound on the change of its result when each of its inputs changes by at most 1.
    """

    name: str
    operation: str
    norm: float


@dataclass(frozen=True, repr=False)
class LipschitzBound:
    """The Lipschitz constant lies between `lower` and `upper`. Prints as a table.

    Attributes:
        p: The norm, on both input and output.
        upper: A sound bound, infinite if any operation is unsupported.
        lower: The largest Jacobian norm found on the example batch.
        layers: One row for each operation, except those that only move entries.
        unsupported: The names of the operations that have no bound.
    """

    p: float
    upper: float
    lower: float
    layers: list[LayerBound]
    unsupported: list[str]

    def __repr__(self) -> str:
        rows = [("layer", "operation", "norm"), *((name, op, f"{norm:.4g}") for name, op, norm in self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"{name:<{widths[0]}}  {op:<{widths[1]}}  {norm:>{widths[2]}}" for name, op, norm in rows]
        lines.append(f"Lipschitz constant for p={self.p:g}: at least {self.lower:.4g}, at most {self.upper:.4g}")
        if self.unsupported:
            lines.append(f"No bound for: {', '.join(self.unsupported)}")
        return "\n".join(lines)


def lipschitz_bound(
    model: nn.Module,
    example_input: Tensor | Mapping[str, Any],
    p: Order,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> LipschitzBound:
    """Bound the smallest L with ||f(x) - f(x')||_p <= L ||x - x'||_p for all x and x'.

    The result holds in eval mode, for inputs of the example's shape. The model is left as it was found.

    Args:
        model: Any module that `torch.export` can trace. Several outputs count as one vector, unless one is named
            `logits`.
        example_input: A batch for the model, or a mapping of its arguments. A few samples are enough: their values
            matter only for `.lower`.
        p: 1, 2 or "inf".
        args: The arguments that follow the input. The result holds for these values of them.
        kwargs: Keyword arguments, likewise. The input is the first argument that they leave open.

    Raises:
        ValueError: If the model cannot be traced, or its weights are not finite.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
        >>> model[0].weight.data, model[0].bias.data = torch.tensor([[3.0, 4.0]]), torch.zeros(1)
        >>> lipschitz_bound(model, torch.zeros(1, 2), p=2)
        layer  operation  norm
        0      linear        5
        1      sigmoid    0.25
        Lipschitz constant for p=2: at least 1.25, at most 1.25
    """
    p = as_order(p)
    with inspecting(model):
        call = prepared(model, Call.around(model, example_input, args, kwargs))
        trace = Trace(model, call)
        network, lower = Network.from_trace(trace), 0.0
        with suppress(RuntimeError, TypeError) if network.unsupported else nullcontext():  # it may have no derivative
            lower = largest_jacobian_norm(trace, call.input, p)
        norms = {step: step.norm(p) for step in network.steps if not isinstance(step, Input)}
        layers = [
            LayerBound(step.name, step.operation, norm)
            for step, norm in norms.items()
            if not (isinstance(step, Rearrangement) and math.isclose(norm, 1))
        ]
        return LipschitzBound(p, network.bound(p), lower, layers, network.unsupported)
