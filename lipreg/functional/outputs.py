"""The measures that need data, taken over several batches."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from lipreg.feeding import Call, Example, NoJacobianError, output_of
from lipreg.functional._plain_forward import forward_with_term
from lipreg.functional._tensors import per_sample
from lipreg.functional.jacobian import jacobian_penalty
from lipreg.functional.measures import margin, margins, positive_margin
from lipreg.functional.weights import euclidean_norm
from lipreg.norms import widened

_PROJECTIONS = 10
_SHIFT = 2.0**64  # brings a square that float32 cannot hold into its range


def output_measures(model: nn.Module, examples: Iterable[Example]) -> dict[str, Tensor]:
    """`darc1`, `lcnn`, `jacobian`, `margin` and `positive_margin` of all the samples together, where they apply."""
    generator = torch.Generator().manual_seed(0)
    sums: dict[str, Tensor] = {}
    signed: list[Tensor | None] = []
    count = 0
    for call, targets in examples:
        outputs, jacobian = _run(model, call, generator)
        rows = per_sample(outputs)
        terms = {"darc1": rows.abs().sum(0).view(outputs.shape[1:]), "lcnn": widened(euclidean_norm(rows)).square()}
        if jacobian is not None:
            terms["jacobian"] = len(rows) * jacobian
        sums = {name: _padded_sum(sums[name], term) if sums else term for name, term in terms.items()}
        signed.append(margins(outputs, targets) if targets is not None and _are_labels(targets, outputs) else None)
        count += len(rows)
    measures = {name: total.max() / count for name, total in sums.items()}
    if len(labelled := [values for values in signed if values is not None]) == len(signed):
        values = torch.cat(labelled)
        measures |= {"margin": margin(values), "positive_margin": positive_margin(values)}
    return measures


def _run(model: nn.Module, call: Call, generator: torch.Generator) -> tuple[Tensor, Tensor | None]:
    """The outputs, and their Jacobian term if the input has one."""
    try:
        result, jacobian = forward_with_term(model, call, partial(_jacobian_term, generator=generator))
    except NoJacobianError:
        result, jacobian = call.with_input(call.input.clone()).run(model), None
    return output_of(result).detach(), jacobian


def _jacobian_term(outputs: Tensor, inputs: list[Tensor], generator: torch.Generator) -> Tensor:
    """The term as a float64. If the squared gradients leave float32's range, it is taken again on scaled outputs."""
    term = widened(jacobian_penalty(outputs, inputs, _PROJECTIONS, generator=generator))
    if not (term < 1 / _SHIFT or term.isinf()):
        return term
    factor = _SHIFT if term < 1 else 1 / _SHIFT
    with torch.enable_grad():
        scaled = outputs * factor
    again = widened(jacobian_penalty(scaled, inputs, _PROJECTIONS, generator=generator)) / factor**2
    return again if again.isfinite() else term


def _padded_sum(a: Tensor, b: Tensor) -> Tensor:
    """The sum after padding both with zeros to one shape, as batches of sequences differ in length."""
    total = a.new_zeros([max(lengths) for lengths in zip(a.shape, b.shape, strict=True)])
    for term in (a, b):
        total[tuple(map(slice, term.shape))] += term
    return total


def _are_labels(targets: Tensor, outputs: Tensor) -> bool:
    """Whether each sample has one class index, or a 0 or 1 for a single logit."""
    if outputs.ndim > 2 or outputs.is_complex() or targets.is_complex() or targets.numel() != len(outputs):
        return False
    return bool(((targets == targets.long()) & (targets >= 0) & (targets < max(2, outputs[0].numel()))).all())
