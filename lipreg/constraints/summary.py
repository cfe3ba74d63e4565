"""Telling the user which weights a constraint holds and which it leaves free."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lipreg.checks import abridged
from lipreg.layers import Layer, find_layers, named_modules, transformed_weight


def obstacle(layer: Layer) -> str | None:
    """Why the layer can never be constrained."""
    if layer.is_computed:
        return "its weight is already parametrized"
    if transformed_weight(layer.module) is not None:
        return "its forward transforms its weight"
    return "it has no weight to scale" if layer.parameter is None else None


def summarize(model: nn.Module, goal: str, held: Collection[Layer], free: Mapping[str, str]) -> str:
    """Two lines at most. ``free`` gives the reason for each chosen layer that is not held."""
    kinds = Counter(layer.kind for layer in held)
    lines = [f"{goal} on {len(held)} layer(s): {', '.join(f'{n} {kind}' for kind, n in kinds.items()) or 'none yet'}."]

    names = {layer.name for layer in held}
    known = find_layers(model)
    by_reason = defaultdict(list)
    for layer in known:
        if layer.name not in names:
            by_reason[free.get(layer.name, "not selected")].append(layer.name)
    covered = {inner for layer in known for user in layer.users for inner in (user, *_parametrizations(user))}
    for name, module in named_modules(model):
        if isinstance(module, _BatchNorm) and module not in covered:
            by_reason["it has no running statistics"].append(name)
        elif module not in covered and next(module.parameters(recurse=False), None) is not None:
            by_reason[f"no rule for {type(module).__name__}"].append(name or "the model's own parameters")
    if by_reason:
        lines.append(f"Left free: {'; '.join(f'{abridged(names, 4)} ({why})' for why, names in by_reason.items())}.")
    return "\n".join(lines)


def _parametrizations(module: nn.Module) -> list[nn.Module]:
    return list(getattr(module, "parametrizations", nn.ModuleDict()).modules())
