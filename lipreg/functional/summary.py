"""Every complexity measure in one call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from lipreg.functional import measures
from lipreg.functional.outputs import Pair, output_measures
from lipreg.functional.penalties import l2_penalty
from lipreg.functional.weights import measure_layers, select_layers
from lipreg.layers import Selectors, evaluating
from lipreg.norms import Gain, Order

NORMS: dict[str, Order] = {"l1": 1, "l2": 2, "linf": "inf"}

_OVER_MARGIN = (
    measures.log10_l1_inf,
    measures.log10_frobenius,
    measures.log10_spectral_l1_2,
    measures.log10_spectral_frobenius,
    measures.log10_normalized,
)


class Complexity(NamedTuple):
    """What `complexity` measured.

    Attributes:
        totals: The measures of the whole network, by name.
        norms: For each of `"l1"`, `"l2"` and `"linf"`, the layers' operator norms by name.
    """

    totals: dict[str, float]
    norms: dict[str, dict[str, float]]


@torch.no_grad()
def complexity(
    model: nn.Module, batches: Sequence[Pair] = (), *, module: nn.Module | None = None, layers: Selectors | None = None
) -> Complexity:
    """Take all measures that the data allows, in eval mode and on the model's device. The model is left as it was.

    The Jacobian term is exact for up to ten outputs, and beyond that estimated from ten fixed directions per sample.
    Integer inputs have none. The margins, and the measures that divide by one, need class labels.

    Args:
        model: Any module. To be measured on data, it must return one tensor.
        batches: Pairs of inputs and targets, which may be None. Without them only the weights are measured.
        module: The submodule to feed and to measure. Its layers keep the names that they have in `model`.
        layers: The layers whose weights count. By default all.

    Example:
        >>> totals, norms = complexity(nn.Sequential(nn.Linear(4, 3)), [(torch.ones(2, 4), torch.tensor([0, 2]))])
        >>> round(totals["jacobian"] / totals["l2"], 4), list(norms["l2"])
        (1.0, ['0'])
    """
    part = model if module is None else module
    selected = select_layers(model, part, layers)
    with evaluating(part), _buffers_kept(part):
        totals = output_measures(part, batches) if batches else {}
        norms = measure_layers(part, selected, batches[0][0][:2].clone() if batches else None)
        weights = (layer.weight for layer in selected if not isinstance(layer.operator, Gain))
        totals["l2"] = l2_penalty(weights if layers else part)
    totals["stable_rank"] = measures.stable_rank(norms)
    totals |= {f"log10_product_{norm}": measures.log10_product(norms, p) for norm, p in NORMS.items()}
    if (gamma := totals.get("positive_margin")) is not None:
        totals |= {measure.__name__: measure(norms, gamma) for measure in _OVER_MARGIN}

    tensors = [*totals.values(), *(getattr(norms, norm) for norm in NORMS)]
    values = iter(torch.cat([tensor.to(norms.l2).view(-1) for tensor in tensors]).tolist())  # one transfer for all
    numbers = {name: next(values) for name in totals}
    numbers["log10_vc"] = measures.log10_vc(sum(parameter.numel() for parameter in part.parameters()))
    return Complexity(numbers, {norm: {name: next(values) for name in norms.names} for norm in NORMS})


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """Let the model work on copies of its buffers: some, such as a quantizer's, change in eval mode too."""
    originals = [(module._buffers, dict(module._buffers)) for module in model.modules() if module._buffers]
    with torch.inference_mode(False):
        for buffers, original in originals:
            buffers.update({name: buffer.clone() for name, buffer in original.items() if buffer is not None})
    try:
        yield
    finally:
        for buffers, original in originals:
            buffers.update(original)
