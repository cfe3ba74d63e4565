"""Which weights of a model a measure or a constraint leaves out, and why."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from torch import nn

from lipreg.checks import abridged
from lipreg.internals.torch import AnyBatchNorm

from .finding import all_layers, named_modules
from .layer import Layer
from .ties import Footprints


def left_out(model: nn.Module, layers: Collection[Layer], reasons: Mapping[str, str] | None = None) -> str:
    """The weights that are not among ``layers``, grouped by reason; an empty string if there are none.

    Args:
        reasons: The reason for some of the other layers, by name. The rest count as not selected.

    Examples:
        >>> from lipreg.layers import find_layers
        >>> model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.PReLU())
        >>> left_out(model, find_layers(model))
        "0 (select 'Embedding' to include it); 2 (no rule for PReLU)"
    """
    names, covered, known = {layer.name for layer in layers}, Footprints(layers), all_layers(model)
    by_reason = defaultdict(list)
    for layer in known:
        if layer.name not in names and not covered.tied_to(layer):
            default = f"select {layer.kind.split()[0]!r} to include it" if layer.optional else "not selected"
            by_reason[(reasons or {}).get(layer.name, default)].append(layer.name)
    with_rule = {inner for layer in known for user in layer.users for inner in _parts(user, layer)}
    for name, module in named_modules(model):
        if isinstance(module, AnyBatchNorm) and module not in with_rule:
            by_reason["it has no running statistics"].append(name)
        elif module not in with_rule and next(module.parameters(recurse=False), None) is not None:
            by_reason[f"no rule for {type(module).__name__}"].append(name or "the model's own parameters")
    return "; ".join(f"{abridged(names, 4)} ({reason})" for reason, names in by_reason.items())


def tied_outsiders(model: nn.Module, layers: Collection[Layer]) -> str:
    """The other layers whose weights change with these, such as an embedding that is tied to the head."""
    names, covered = {layer.name for layer in layers}, Footprints(layers)
    ties = {layer.name: covered.tied_to(layer) for layer in all_layers(model) if layer.name not in names}
    return abridged((f"{name} (with {tied[0].name})" for name, tied in ties.items() if tied), 4)


def _parts(module: nn.Module, layer: Layer) -> list[nn.Module]:
    """The modules whose parameters make up the layer's weight."""
    if layer.is_adapted:
        return list(module.modules())
    return [module, *getattr(module, "parametrizations", nn.ModuleDict()).modules()]
