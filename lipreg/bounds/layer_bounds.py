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
    """Gives the layers of each chosen network the largest common bound at which the network keeps its constant.

    A network is traced at its first call. Pooling and sums make the constant depend on the input's shape, so `update`
    also traces each further shape that the network has been called with.

    Args:
        pattern: ``True`` for the whole model, or a glob for the names or class names of its submodules.
        input_name: Which of a network's several inputs the constant is for. See `Call.of`.

    Attributes:
        layers: Those of the given layers that lie in one of the networks.
        bounds: The bound on each layer of the networks that have been traced.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        pattern: bool | str,
        constant: float,
        p: float,
        input_name: str | None = None,
    ) -> None:
        self._input_name = input_name
        self._parts = {
            module: _Part(module, name, _within(module, layers), constant, p)
            for module, name in _networks(model, pattern, layers).items()
        }
        self.layers = list(dict.fromkeys(layer for part in self._parts.values() for layer in part.layers))
        self.bounds: dict[Layer, float] = {}
        for layer in self.layers:
            if layer.is_adapted or is_sharded(layer.parameter):
                raise ValueError(f"`network` cannot account for {layer.name!r}: it is sharded, or has an adapter.")

    def watch(self, on_traced: Callable[[list[Layer]], None], replicas: Replicas) -> list[Any]:
        """Hook each network, to call `on_traced` with its layers just before its first forward. Return the handles.

        With several ranks and several networks, `on_traced` is not called. It exchanges messages, which would deadlock
        if the ranks called different networks. The layers then get their bounds at the next `update`.
        """
        self._on_traced = None if replicas.are_several and len(self._parts) > 1 else on_traced
        return [module.register_forward_pre_hook(LocalHook(self._on_call), with_kwargs=True) for module in self._parts]

    def chosen_inputs(self) -> list[str]:
        """The name of the input that the constant is for, in each network that has been called with several."""
        return sorted({call.chosen for part in self._parts.values() for call in part.calls.values()} - {""})

    def state_dict(self) -> dict[str, Any]:
        """The input shapes that each network has been called with."""
        return {part.name: list(part.shapes) for part in self._parts.values()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for part in self._parts.values():
            part.shapes += [shapes for shapes in state.get(part.name, ()) if shapes not in part.shapes]

    def check_traced(self, used: Sequence[Layer]) -> None:
        if untraced := [layer.name for layer in used if layer not in self.bounds]:
            raise ValueError(
                f"`network` needs to see the network called, but {abridged(untraced, 4)} got a gradient without that. "
                "Call the module as `module(x)`, and not its `forward` or its parts, or name the part that you call."
            )

    def update(self, replicas: Replicas) -> None:
        """Recompute `bounds`. They change with a new input shape, a learned slope, or a layer that is unfrozen."""
        bounds = dict.fromkeys(self.layers, math.inf)
        for part in self._parts.values():
            bound = part.layer_bound()
            bounds |= {layer: min(bound, bounds[layer]) for layer in part.layers}
        least = replicas.least(list(bounds.values()), self.layers[0].parameter.device)  # ranks see different shapes
        self.bounds = {layer: bound for layer, bound in zip(bounds, least, strict=True) if bound < math.inf}

    def _on_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_exporting() and not is_redirected(module):
            part = self._parts[module]
            shapes = [tuple(each.shape[1:]) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
            if part.graph is None or shapes not in part.shapes:
                torch.compiler.disable(self._record)(part, args, kwargs, shapes)

    def _record(self, part: "_Part", args: tuple[Any, ...], kwargs: dict[str, Any], shapes: list[Any]) -> None:
        """Note a call with new shapes. Only the first call is traced at once, because new bounds change the weights.

        At a later call, autograd may have saved those weights, and the other ranks may have no new shape to report.
        """
        if shapes not in part.shapes:
            part.shapes.append(shapes)
        part.calls[str(shapes)] = Call.of(part.module, args, kwargs, self._input_name).map(lambda x: _zeros(x, x.shape))
        if part.graph is None:
            part.graph = part.trace(shapes)
            if self._on_traced:
                self._on_traced(part.layers)


class _Part:
    """One module of the model, whose constant is to be at most `constant`.

    Attributes:
        shapes: For each kind of call, the shapes of its tensors without their first axis.
        calls: A call on zeros for each of these that has occurred in this process, by the shapes as text.
        graph: The trace for the shapes on which the constant is largest, or None before the first call. Only one is
            kept, as each holds copies of the weights.
    """

    def __init__(self, module: nn.Module, name: str, layers: list[Layer], constant: float, p: float) -> None:
        self.module, self.name, self.layers, self._constant, self._p = module, name, layers, constant, p
        self.shapes: list[Any] = []
        self.calls: dict[str, Call] = {}
        self.graph: WorstCase | None = None
        self._traced: list[Any] = []
        self._bound, self._reached = 1.0, math.nan  # the layers' bound, and the constant it gave when it was chosen

    def layer_bound(self) -> float:
        """The common bound on the trainable layers; infinite before the first call."""
        if self.graph is None:
            return math.inf
        trained = [layer.parameter for layer in self.layers if layer.parameter.requires_grad]
        self._solve(self.graph, trained)
        for shapes in self.shapes:
            if shapes not in self._traced:
                # Which shape is worst depends on the layers' bound, so each is compared at the latest solution.
                norms = dict.fromkeys(trained, self._bound)
                self.graph = max(self.graph, self.trace(shapes), key=methodcaller("bound", norms))
                self._solve(self.graph, trained)
        return self._bound

    def trace(self, shapes: list[Any]) -> WorstCase:
        """The module's graph on one sample of these shapes."""
        self._traced.append(shapes)
        if (call := self.calls.get(str(shapes))) is None:  # shapes from a checkpoint: resize the first call to them
            first, remaining = next(iter(self.calls.values())), iter(shapes)
            call = first.map(lambda x: _zeros(x, (*x.shape[:1], *next(remaining, x.shape[1:]))))
        try:
            graph = WorstCase(self.module, call.rows(slice(1)) if call.input.ndim > 1 else call, self._p, self.layers)
        except ValueError:  # the first axis need not be a batch: a convolution takes a lone image too
            graph = WorstCase(self.module, call, self._p, self.layers)
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        chosen = {layer.parameter for layer in self.layers}
        if free := [names[weight] for weight in graph.weights if weight.requires_grad and weight not in chosen]:
            raise ValueError(f"{self.name} has no bound while these weights train freely: {abridged(free, 4)}.")
        return graph

    def _solve(self, graph: WorstCase, trained: list[nn.Parameter]) -> None:
        """Choose the layers' bound again, if the graph's constant at the present one has changed."""
        if trained and graph.bound(dict.fromkeys(trained, self._bound)) != self._reached:
            self._bound = graph.common_bound(trained, self._constant)
            self._reached = graph.bound(dict.fromkeys(trained, self._bound))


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
    """Zeros of the same type and device, which take no memory."""
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(shape)


def _within(module: nn.Module, layers: Sequence[Layer]) -> list[Layer]:
    inside = set(module.modules())
    return [layer for layer in layers if inside.intersection(layer.users)]
