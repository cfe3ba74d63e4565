"""Every complexity measure in one call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from lipreg.feeding import Example, read_batch
from lipreg.functional import measures
from lipreg.functional.outputs import output_measures
from lipreg.functional.penalties import penalized_weights
from lipreg.functional.weights import euclidean_norm, measure_layers, select_layers, warn_of_omissions
from lipreg.internals.torch import own_buffers
from lipreg.layers import Layer, Selectors, evaluating, gathered
from lipreg.norms import NORMS, widened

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


def complexity(
    model: nn.Module,
    batches: Iterable[Any] = (),
    *,
    module: nn.Module | None = None,
    layers: Selectors | None = None,
    input_name: str | None = None,
) -> Complexity:
    """Take all measures that the data allows, in eval mode. The model is left as it was.

    The Jacobian term is exact for up to ten outputs, and beyond that estimated from ten fixed directions per sample.
    For tokens it is taken at their embeddings. The margins, and the measures that divide by one, need class labels.

    Args:
        model: Any module. To be measured on data, it must return one tensor, or a result with `logits`.
        batches: Each is `(input, targets)`, the model's several inputs and then the targets, or a dict of its
            arguments and `labels`. The targets may be missing. Without batches only the weights are measured.
            They are read one at a time, and must be on the model's device.
        module: The submodule to feed and to measure. Its layers keep the names that they have in `model`.
        layers: The layers whose weights count. By default as for `weight_norms`, with its warning.
        input_name: The argument of `forward` for which the Jacobian is taken, where several could be meant.

    Examples:
        >>> totals, norms = complexity(nn.Sequential(nn.Linear(4, 3)), [(torch.ones(2, 4), torch.tensor([0, 2]))])
        >>> round(totals["jacobian"] / totals["l2"], 4), list(norms["l2"])
        (1.0, ['0'])
    """
    if isinstance(batches, Tensor | Mapping):
        raise TypeError(f"batches is a loader or a list, got a {type(batches).__name__}. Pass one batch as `[batch]`.")
    network = model if module is None else module
    selected = select_layers(model, network, layers)
    warn_of_omissions("complexity", network, selected, layers)
    examples = (read_batch(network, batch, input_name) for batch in batches)
    return measure_network(network, selected, examples, layers is None)


@torch.no_grad()
def measure_network(
    network: nn.Module, selected: Sequence[Layer], examples: Iterable[Example], whole: bool
) -> Complexity:
    """`complexity` for layers that have been selected already. The L2 term covers these, or the `whole` network."""
    examples = iter(examples)
    with evaluating(network), _state_restored(network), torch.compiler.set_stance("force_eager"):
        totals, call = {}, None
        if first := next(examples, None):
            call = first[0].rows(slice(2)).map(Tensor.clone)  # gives the convolutions their input sizes
            totals = output_measures(network, chain([first], examples))
        norms = measure_layers(network, selected, call)
        chosen = (layer.weight for layer in selected if not layer.operator.is_diagonal)
        weights = map(gathered, penalized_weights(network)) if whole else chosen
        totals["l2"] = sum((widened(euclidean_norm(weight)).square().cpu() for weight in weights), torch.zeros(()))
    totals["stable_rank"] = measures.stable_rank(norms)
    totals |= {f"log10_product_{norm}": measures.log10_product(norms, p) for norm, p in NORMS.items()}
    if (gamma := totals.get("positive_margin")) is not None:
        totals |= {measure.__name__: measure(norms, gamma) for measure in _OVER_MARGIN}

    numbers = {name: total.item() for name, total in totals.items()}
    numbers["log10_vc"] = measures.log10_vc(sum(parameter.numel() for parameter in network.parameters()))
    by_layer = {norm: dict(zip(norms.names, getattr(norms, norm).tolist(), strict=True)) for norm in NORMS}
    return Complexity(numbers, by_layer)


@contextmanager
def _state_restored(model: nn.Module) -> Iterator[None]:
    """Undo what a forward pass does to the modules' buffers and attributes, which may change in eval mode too.

    Both are restored, since they may depend on each other, as a cached table and its length do.
    """
    # A lazy module must keep what its first call sets. TorchScript stores its state outside Python.
    modules = [each for each in model.modules() if not isinstance(each, LazyModuleMixin | torch.jit.ScriptModule)]
    originals = [(table, dict(table)) for module in modules for table in (vars(module), own_buffers(module))]
    with torch.inference_mode(False):
        for buffers in map(own_buffers, modules):
            buffers.update({name: buffer.clone() for name, buffer in buffers.items() if buffer is not None})
    try:
        yield
    finally:
        for table, original in originals:
            table.update(original)
            for name in table.keys() - original.keys():
                del table[name]
