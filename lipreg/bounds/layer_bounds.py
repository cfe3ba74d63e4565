"""One bound on a whole model or submodule, turned into a common bound on its layers."""

import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from operator import methodcaller
from typing import Any

import torch
from torch import nn

from lipreg.bounds.worst_case import WorstCase
from lipreg.checks import abridged
from lipreg.feeding import Call
from lipreg.internals.lightning import is_redirected
from lipreg.internals.torch import is_exporting, tree_leaves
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
        self.layers = list(dict.fromkeys(layer for inside in self._layers.values() for layer in inside))
        self.bounds: dict[Layer, float] = {}
        self._graphs: dict[nn.Module, WorstCase] = {}  # for the shape on which the constant is largest
        self._shapes: dict[nn.Module, list[Any]] = {net: [] for net in self._names}
        self._traced: dict[nn.Module, list[Any]] = {net: [] for net in self._names}
        self._calls: dict[nn.Module, dict[str, Call]] = {net: {} for net in self._names}  # by their shapes
        self._chosen: dict[nn.Module, tuple[float, float]] = {}  # the layers' bound, and the constant that it gave then
        for layer in self.layers:
            if layer.is_adapted or is_sharded(layer.parameter):
                raise ValueError(f"`network` cannot account for {layer.name!r}: it is sharded, or has an adapter.")

    def watch(self, on_traced: Callable[[list[Layer]], None], replicas: Replicas) -> list[Any]:
        """Return the hooks that wait for the first calls. Each reports its layers before they are used, unless ranks
        may call different networks: then no message between them is safe until the next `update`."""
        self._on_traced = None if replicas.are_several and len(self._names) > 1 else on_traced
        return [net.register_forward_pre_hook(LocalHook(self._on_call), with_kwargs=True) for net in self._names]

    def state_dict(self) -> dict[str, Any]:
        """The input shapes that each network has met."""
        return {self._names[net]: list(shapes) for net, shapes in self._shapes.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for net, name in self._names.items():
            self._shapes[net] += [shapes for shapes in state.get(name, ()) if shapes not in self._shapes[net]]

    def check_traced(self, used: Sequence[Layer]) -> None:
        if untraced := [layer.name for layer in used if layer not in self.bounds]:
            raise ValueError(
                f"`network` needs to see the network called, but {abridged(untraced, 4)} got a gradient without that. "
                "Call the module as `module(x)`, and not its `forward` or its parts, or name the part that you call."
            )

    def update(self, replicas: Replicas) -> None:
        """Choose anew where a constant has moved: with a new shape, a learned slope or a layer that thaws."""
        bounds = dict.fromkeys(self.layers, math.inf)
        for net in self._graphs:
            trained, (bound, constant) = self._trained(net), self._chosen.get(net, (1.0, None))
            norms = dict.fromkeys(trained, bound)
            for shapes in self._shapes[net]:
                if shapes not in self._traced[net]:
                    self._graphs[net] = max(
                        self._graphs[net], self._trace(net, shapes), key=methodcaller("bound", norms)
                    )
            if trained and self._graphs[net].bound(norms) != constant:
                bound = self._graphs[net].common_bound(trained, self._constant)
                self._chosen[net] = bound, self._graphs[net].bound(dict.fromkeys(trained, bound))
            bounds |= {layer: min(bound, bounds[layer]) for layer in self._layers[net]}
        least = replicas.least(list(bounds.values()), self.layers[0].parameter.device)  # ranks meet different shapes
        self.bounds = {layer: bound for layer, bound in zip(bounds, least, strict=True) if bound < math.inf}

    def _trained(self, net: nn.Module) -> list[nn.Parameter]:
        return [layer.parameter for layer in self._layers[net] if layer.parameter.requires_grad]

    def _on_call(self, net: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_exporting() and not is_redirected(net):
            shapes = [tuple(each.shape[1:]) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
            if net not in self._graphs or shapes not in self._shapes[net]:
                torch.compiler.disable(self._meet)(net, args, kwargs, shapes)

    def _meet(self, net: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: list[Any]) -> None:
        """Only the first call changes weights: later, autograd may have saved them, and no other rank takes part."""
        if shapes not in self._shapes[net]:
            self._shapes[net].append(shapes)
        self._calls[net][str(shapes)] = Call.of(net, args, kwargs).map(lambda x: _zeros(x, x.shape))
        if net not in self._graphs:
            self._graphs[net] = self._trace(net, shapes)
            if self._on_traced:
                self._on_traced(self._layers[net])

    def _trace(self, net: nn.Module, shapes: list[Any]) -> WorstCase:
        self._traced[net].append(shapes)
        if (call := self._calls[net].get(str(shapes))) is None:  # met before resuming: the first call stands in for it
            first, remaining = next(iter(self._calls[net].values())), iter(shapes)
            call = first.map(lambda x: _zeros(x, (*x.shape[:1], *next(remaining, x.shape[1:]))))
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


def _zeros(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A tensor that takes no memory."""
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(shape)


def _within(module: nn.Module, layers: Sequence[Layer]) -> list[Layer]:
    inside = set(module.modules())
    return [layer for layer in layers if inside.intersection(layer.users)]
