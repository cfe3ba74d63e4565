"""One bound on a whole model or submodule, turned into a common bound on its layers."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from lipreg.checks import abridged
from lipreg.feeding import Call
from lipreg.internals.lightning import is_redirected
from lipreg.layers import LocalHook, is_sharded, named_modules

from .member import Member
from .settings import Settings

_LOG_RANGE = 60  # layer bounds are sought from exp(-60) to exp(60)


class NetworkBound:
    """Traces each chosen network at its first call, and gives its layers the largest bound that keeps its constant."""

    def __init__(
        self, model: nn.Module, members: list[Member], settings: Settings, on_bounds: Callable[[list[Member]], None]
    ) -> None:
        self._constant, self._p, self._on_bounds = members[0].asked, settings.p, on_bounds
        self._names = _networks(model, settings.network, members)
        self._members = {net: [m for m in members if _contains(net, m)] for net in self._names}
        self.members = [member for member in members if any(member in each for each in self._members.values())]
        self._graphs: dict[nn.Module, Any] = {}
        self._checked: dict[nn.Module, float] = {}  # each network's constant when its layers' bound was chosen
        for member in self.members:
            if member.layer.is_adapted or is_sharded(member.parameter):
                raise ValueError(
                    f"`network` cannot account for {member.layer.name!r}: it is sharded, or has an adapter."
                )
            member.asked = math.nan

    def watch(self) -> list[Any]:
        """Return the hooks that wait for the first calls."""
        return [net.register_forward_pre_hook(LocalHook(self._on_call), with_kwargs=True) for net in self._names]

    def check_traced(self, used: Sequence[Member]) -> None:
        if untraced := [member.layer.name for member in used if math.isnan(member.asked)]:
            raise ValueError(
                f"`network` needs to see the network called, but {abridged(untraced, 4)} got a gradient without that. "
                "Call the module as `module(x)`, and not its `forward` or its parts, or name the part that you call."
            )

    def update(self) -> bool:
        """Choose anew where the constant has moved, as it does with a learned slope. Return whether any has."""
        moved = [net for net in self._graphs if self._constant_at(net, None) != self._checked.get(net)]
        for net in moved:
            bound = self._layer_bound(net)
            for member in self._members[net]:
                shared = sum(member in each for each in self._members.values()) > 1 and not math.isnan(member.asked)
                member.asked = min(bound, member.asked) if shared else bound
            self._checked[net] = self._constant_at(net, None)
        return bool(moved)

    def _on_call(self, net: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if net not in self._graphs and not torch.compiler.is_exporting() and not is_redirected(net):
            torch.compiler.disable(self._trace)(net, args, kwargs)

    def _trace(self, net: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from lipreg.bounds import WorstCase

        call, chosen = Call.of(net, args, kwargs), {member.parameter for member in self._members[net]}
        try:
            graph = WorstCase(net, call.rows(slice(1)) if call.input.ndim > 1 else call, self._p)
        except ValueError:  # the first axis need not be a batch: a convolution takes a lone image too
            graph = WorstCase(net, call, self._p)
        names = {parameter: name for name, parameter in net.named_parameters()}
        if free := [names[weight] for weight in graph.weights if weight.requires_grad and weight not in chosen]:
            raise ValueError(f"{self._names[net]} has no bound while these weights train freely: {abridged(free, 4)}.")
        self._graphs[net] = graph
        self.update()
        self._on_bounds(self._members[net])

    def _constant_at(self, net: nn.Module, bound: float | None) -> float:
        """The network's constant if its trainable layers have this bound, or their present ones."""
        trained = [member for member in self._members[net] if member.parameter.requires_grad]
        bounds = {member.parameter: member.asked if bound is None else bound for member in trained}
        return math.nan if any(map(math.isnan, bounds.values())) else self._graphs[net].bound(bounds)

    def _layer_bound(self, net: nn.Module) -> float:
        from scipy.optimize import brentq

        def excess(log_bound: float) -> float:
            return math.log(min(max(self._constant_at(net, math.exp(log_bound)) / self._constant, 1e-300), 1e300))

        if excess(-_LOG_RANGE) >= 0:
            raise ValueError(
                f"{self._names[net]} cannot be made {self._constant:g}-Lipschitz: its bound is still "
                f"{self._constant_at(net, 0):.4g} with its trainable layers at zero, as that of x + f(x) is 1. "
                'Ask for more, or bound the branches alone, such as with network="*.branch".'
            )
        if excess(_LOG_RANGE) <= 0:
            return math.exp(_LOG_RANGE)
        return math.exp(brentq(excess, -_LOG_RANGE, _LOG_RANGE, xtol=1e-10) - 2e-10)


def _networks(model: nn.Module, pattern: bool | str, members: Sequence[Member]) -> dict[nn.Module, str]:
    """The outermost modules that match, with their names for messages. ``True`` matches any that has a ``forward``."""
    modules = {module: name for name, module in named_modules(model) if any(_contains(module, m) for m in members)}
    found: dict[nn.Module, str] = {}
    for module, name in modules.items():
        kind, method = type(module).__name__, type(module).forward.__qualname__
        if isinstance(pattern, str):
            matches = fnmatchcase(name, pattern) or fnmatchcase(kind, pattern)
        else:
            matches = method not in ("_forward_unimplemented", "LightningModule.forward")
        if matches and not any(module in outer.modules() for outer in found):
            found[module] = repr(name) if name else kind
    if not found or (pattern is True and len(found) > 1):
        choices = abridged(name for name in modules.values() if name)
        raise ValueError(
            f"network={pattern!r} does not tell which module to bound. Give a glob for some of: {choices}."
        )
    return found


def _contains(module: nn.Module, member: Member) -> bool:
    return any(each in member.layer.users for each in module.modules())
