"""The measures that need data, taken over several batches."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lipreg.functional._tensors import per_sample
from lipreg.functional.jacobian import jacobian_forward
from lipreg.functional.measures import margin, margins, positive_margin
from lipreg.functional.penalties import darc1_penalty, lcnn_penalty

Pair = tuple[Tensor, Tensor | None]

_PROJECTIONS = 10


def output_measures(model: nn.Module, batches: Iterable[Pair]) -> dict[str, Tensor]:
    """`darc1`, `lcnn`, `jacobian`, `margin` and `positive_margin` of all the samples together, where they apply."""
    generator = torch.Generator().manual_seed(0)
    sums: dict[str, Tensor] = {}
    signed: list[Tensor | None] = []
    count = 0
    for x, y in batches:
        if x.is_floating_point():
            outputs, jacobian = jacobian_forward(model, x, _PROJECTIONS, generator=generator)
            means = {"lcnn": lcnn_penalty(outputs), "jacobian": jacobian}
        else:
            outputs = model(x)
            means = {"lcnn": lcnn_penalty(outputs)}
        means["darc1"] = per_sample(outputs).abs().mean(0, keepdim=True)  # the maximum comes last
        sums = {name: sums.get(name, 0) + len(outputs) * mean for name, mean in means.items()}
        signed.append(margins(outputs, y) if y is not None and _are_labels(y, outputs) else None)
        count += len(outputs)
    measures = {name: total / count for name, total in sums.items()}
    measures["darc1"] = darc1_penalty(measures["darc1"])
    if len(labelled := [values for values in signed if values is not None]) == len(signed):
        values = torch.cat(labelled)
        measures |= {"margin": margin(values), "positive_margin": positive_margin(values)}
    return measures


def _are_labels(targets: Tensor, outputs: Tensor) -> bool:
    """Whether each sample has one class index, or a 0 or 1 for a single logit."""
    if outputs.ndim > 2 or targets.numel() != len(outputs):
        return False
    return bool(((targets == targets.long()) & (targets >= 0) & (targets < max(2, outputs[0].numel()))).all())
