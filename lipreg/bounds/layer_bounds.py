"""One bound on a whole model or submodule, turned into a common bound on its layers."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from lipreg.bounds.worst_case import WorstCase
from lipreg.checks import abridged
from lipreg.feeding import Call
from lipreg.internals.lightning import is_redirected
from lipreg.layers import Layer, LocalHook, Replicas, is_sharded, named_modules


class LayerBounds:
    """Traces each chosen network at its first call, and gives its layers the largest bound that keeps its constant.

    Pooling and sums make the constant depend on the input's shape, so `update` traces each further shape.

    Args:
        pattern: ``True`` for the whole model, or a glob for the names or class names of its submodules.

    Attributes:
        layers: Those of the given layers that lie in one of the networks.
        bounds: The bound on each layer of the networks that have been traced.
    """

    def __init__(
        self, model: nn.Module, layers: Sequence[Layer], pattern: bool | str, constant: float, p: float
    ) -> None:
        self._constant, self._p = constant, p
        self._names = _networks(model, pattern, layers)
        self._layers = {net: _within(net, layers) for net in self._names}
        self.layers = {layer for inside in self._layers.values() for layer in inside}
        self.bounds: dict[Layer, float] = {}
        self._graphs: dict[nn.Module, WorstCase] = {}  # for the shape on which the constant is largest
        self._shapes: dict[nn.Module, list[Any]] = {net: [] for net in self._names}
        self._untraced: list[tuple[nn.Module, Call]] = []
        self._chosen: dict[nn.Module, tuple[float, float]] = {}  # the layers' bound, and the constant that it gave then
        for layer in self.layers:
            if layer.is_adapted or is_sharded(layer.parameter):
                raise ValueError(f"`network` cannot account for {layer.name!r}: it is sharded, or has an adapter.")

    def watch(self, on_traced: Callable[[list[Layer]], None]) -> list[Any]:
        """Return the hooks that wait for the first calls. Each reports its layers before they are used."""
        self._on_traced = on_traced
        return [net.register_forward_pre_hook(LocalHook(self._on_call), with_kwargs=True) for net in self._names]

    def check_traced(self, used: Sequence[Layer]) -> None:
        if untraced := [layer.name for layer in used if layer not in self.bounds]:
            raise ValueError(
                f"`network` needs to see the network called, but {abridged(untraced, 4)} got a gradient without that. "
                "Call the module as `module(x)`, and not its `forward` or its parts, or name the part that you call."
            )

    def update(self, replicas: Replicas) -> None:
        """Choose anew where a constant has moved: with a new shape, a learned slope or a layer that thaws."""
        while self._untraced:
            net, call = self._untraced.pop()
            norms = dict.fromkeys(self._trained(net), self._chosen.get(net, (1.0,))[0])
            self._graphs[net] = max(self._graphs[net], self._trace(net, call), key=lambda graph: graph.bound(norms))
        bounds: dict[Layer, float] = {}
        for net, graph in self._graphs.items():
            trained, (bound, constant) = self._trained(net), self._chosen.get(net, (1.0, None))
            if trained and graph.bound(dict.fromkeys(trained, bound)) != constant:
                bound = graph.common_bound(trained, self._constant)
                self._chosen[net] = bound, graph.bound(dict.fromkeys(trained, bound))
            bounds |= {layer: min(bound, bounds.get(layer, bound)) for layer in self._layers[net]}
        if bounds:  # each rank has met shapes of its own
            least = replicas.least(list(bounds.values()), next(iter(bounds)).parameter.device)
            self.bounds = dict(zip(bounds, least, strict=True))

    def _trained(self, net: nn.Module) -> list[nn.Parameter]:
        return [layer.parameter for layer in self._layers[net] if layer.parameter.requires_grad]

    def _on_call(self, net: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_exporting() and not is_redirected(net):
            shapes = [tuple(each.shape[1:]) for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
            if shapes not in self._shapes[net]:
                torch.compiler.disable(self._meet)(net, args, kwargs, shapes)

    def _meet(self, net: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: list[Any]) -> None:
        """Only the first call changes weights: later, autograd may have saved them, and no other rank takes part."""
        self._shapes[net].append(shapes)
        call = Call.of(net, args, kwargs).map(lambda x: torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape))
        if net in self._graphs:
            self._untraced.append((net, call))
        else:
            self._graphs[net] = self._trace(net, call)
            self._on_traced(self._layers[net])

    def _trace(self, net: nn.Module, call: Call) -> WorstCase:
        try:
            graph = WorstCase(net, call.rows(slice(1)) if call.input.ndim > 1 else call, self._p)
        except ValueError:  # the first axis need not be a batch: a convolution takes a lone image too
            graph = WorstCase(net, call, self._p)
        names = {parameter: name for name, parameter in net.named_parameters()}
        chosen = {layer.parameter for layer in self._layers[net]}
        if free := [names[weight] for weight in graph.weights if weight.requires_grad and weight not in chosen]:
            raise ValueError(f"{self._names[net]} has no bound while these weights train freely: {abridged(free, 4)}.")
        return graph


def _networks(model: nn.Module, pattern: bool | str, layers: Sequence[Layer]) -> dict[nn.Module, str]:
    """The outermost modules that match, with their names for messages. ``True`` matches any that has a ``forward``."""
    modules = {module: name for name, module in named_modules(model) if _within(module, layers)}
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


def _within(module: nn.Module, layers: Sequence[Layer]) -> list[Layer]:
    inside = set(module.modules())
    return [layer for layer in layers if inside.intersection(layer.users)]
