"""A bound on a model that follows from limits on its layers' norms, whatever the weights within those limits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import exp, inf, isnan, log
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx, nn

from lipreg.bounds.inspection import inspecting, plain_arithmetic, prepared
from lipreg.bounds.network import ROUNDING, Network, merge_rearrangements, translated
from lipreg.bounds.rules import Operation
from lipreg.bounds.steps import LinearMap, Step
from lipreg.bounds.trace import Trace, module_name, operation_name
from lipreg.checks import number
from lipreg.feeding import Call
from lipreg.layers import Layer, all_layers, named_modules
from lipreg.norms import Convolution, Order, as_order

_VIEWS = {"alias", "clone", "detach", "t", "transpose", "permute"}
_LOG_RANGE = 60  # a common norm is sought from exp(-60) to exp(60)


class _Use(NamedTuple):
    """A step's norm is at most `factor` times the operator norm of `weight`."""

    weight: nn.Parameter
    factor: float


class WorstCase:
    """Bounds a model, in eval mode, for all values of its weights that stay within given operator norms.

    The model is traced once, and left as it was found. Each bound then takes one pass over the graph.

    Args:
        model: Any module that `torch.export` can trace.
        example_input: A batch, a mapping of keyword arguments, a tuple of arguments of which the first varies, or a
            `feeding.Call`. The bounds hold for its shapes, and any values of its tensors. One sample is enough.
        p: 1, 2 or "inf".
        layers: For a weight that is tied between layers that apply it differently, those whose norm is limited. By
            default, a limit on the weight holds for all of them.

    Attributes:
        weights: The parameters that act on the varying input as a dense layer, a convolution or BatchNorm's gain.

    Raises:
        ValueError: If the model cannot be traced or has no bound, or if a further input sets its slopes.

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 8), nn.Sigmoid(), nn.Linear(8, 1))
        >>> worst = WorstCase(model, torch.zeros(1, 2), p=2)
        >>> round(worst.bound(dict.fromkeys(worst.weights, 4.0)), 6)
        4.0
    """

    def __init__(self, model: nn.Module, example_input: Any, p: Order, layers: Sequence[Layer] = ()) -> None:
        x, *args = example_input if isinstance(example_input, tuple) else [example_input]
        call = x if isinstance(x, Call) else Call.around(model, x, args)
        self._model, self._p, self._layers = model, as_order(p), layers
        with inspecting(model):
            self._trace = Trace(model, prepared(model, call))
            self._graph = _Graph(model, self._trace, self._p, layers)
        self.weights: list[nn.Parameter] = list(dict.fromkeys(use.weight for use in self._graph.uses.values()))

    def bound(self, norms: Mapping[nn.Parameter, float]) -> float:
        """A bound that holds whenever each of these weights has at most this norm, and all else stays as it is now.

        A convolution's norm is that at its real input size, and BatchNorm's gain is listed under its gamma.

        Raises:
            ValueError: If a listed weight changes the model's slopes other than as a layer.
        """
        norms = {weight: number("A norm", norm, zero=True, below=None) for weight, norm in norms.items()}
        with plain_arithmetic(self._trace.device):
            if self._graph.is_outdated(norms):
                self._graph = _Graph(self._model, self._trace, self._p, self._layers)
            return self._graph.bound(norms)

    def common_bound(self, weights: Iterable[nn.Parameter], constant: float) -> float:
        """The largest norm that, given to all of these weights, keeps `bound` at most `constant`.

        Raises:
            ValueError: If there is none.
        """
        from scipy.optimize import brentq

        weights, constant = list(weights), number("constant", constant)

        def excess(log_norm: float) -> float:
            return log(min(max(self.bound(dict.fromkeys(weights, exp(log_norm))) / constant, 1e-300), 1e300))

        if excess(-_LOG_RANGE) >= 0:
            raise ValueError(
                f"{type(self._model).__name__} cannot be made {constant:g}-Lipschitz: its bound is still "
                f"{self.bound(dict.fromkeys(weights, 0)):.4g} with its trainable layers at zero, as that of x + f(x) "
                'is 1. Ask for more, or bound the branches alone, such as with network="*.branch".'
            )
        if excess(_LOG_RANGE) <= 0:
            return exp(_LOG_RANGE)
        return exp(brentq(excess, -_LOG_RANGE, _LOG_RANGE, xtol=1e-10) - 2e-10)


class _Graph:
    """The steps of a model at its present weights, and the model's tensors that decide each step's norm.

    Attributes:
        uses: For each step that applies a layer's weight, how that layer's norm limits the step's.
    """

    def __init__(self, model: nn.Module, trace: Trace, p: float, limited: Sequence[Layer]) -> None:
        self._trace, self._p = trace, p
        self._steps, self._operations = translated(trace)
        self._network = Network(merge_rearrangements(self._steps[trace.output]))
        if self._network.unsupported:
            raise ValueError(f"The model has no Lipschitz bound, because of: {', '.join(self._network.unsupported)}.")
        if scaled := [op.name for op in self._operations if op.sources(with_weight=True) & set(trace.further)]:
            raise ValueError(f"The model has no one bound: a further input sets its slopes, in `{scaled[0]}`.")
        self._norms: dict[Step, float] = {}
        self._names = {weight: name for name, weight in model.named_parameters()}

        state, modules = trace.state(), dict(named_modules(model))
        layers = _by_weight(all_layers(model)) | _by_weight(limited)
        self.uses: dict[Step, _Use] = {}
        for op in self._operations:
            if op.applied:
                stored, flipped = _viewed(op.applied)
                step, module = self._steps[op.node], modules.get(module_name(op.node))
                owners = layers.get(state.get(stored), [])
                factor = min((_factor(step, flipped != op.transposed, module, each, p) for each in owners), default=inf)
                if factor < inf:
                    self.uses[step] = _Use(state[stored], factor)

        sources = {source for op in self._operations for source in op.sources(with_weight=True) if source in state}
        self._seen = {source: state[source].detach().clone() for source in sources}
        self._sharing = {source: [w for w in self._names if _overlap(w, state[source])] for source in sources}

    def is_outdated(self, norms: Mapping[nn.Parameter, float]) -> bool:
        """Whether a tensor that `norms` does not limit, and that a step's norm depends on, has changed its value."""
        others = (op for op in self._operations if not self._is_limited(op, norms))
        given = {source for op in others for source in op.sources(with_weight=True)}
        state = self._trace.state() if given else {}
        return not all(torch.equal(state[node], self._seen[node]) for node in given & self._seen.keys())

    def bound(self, norms: Mapping[nn.Parameter, float]) -> float:
        """The bound of the graph, with each listed weight at its listed norm."""
        self._check(norms)

        def radius_after(step: Step, *radii: float) -> float:
            if len(radii) > 1:
                return step.radius(self._p, *radii)
            if (use := self.uses.get(step)) and use.weight in norms:
                return radii[0] * use.factor * norms[use.weight]
            if step not in self._norms:
                self._norms[step] = step.norm(self._p)
            return radii[0] * self._norms[step]

        radius = self._network.propagate(1.0, radius_after)
        return inf if isnan(radius) else radius * ROUNDING

    def _check(self, norms: Mapping[nn.Parameter, float]) -> None:
        """Refuse a listed weight that also changes the slopes in a way that its norm does not limit."""
        if not norms.keys() <= self._names.keys():
            raise ValueError("Every key of `norms` must be a parameter of the model.")
        for op in self._operations:
            for source in op.sources(with_weight=not self._is_limited(op, norms)):
                for weight in norms.keys() & self._sharing.get(source, []):
                    raise ValueError(
                        f"The norm of {self._names[weight]} does not limit the model's slopes: the weight reaches "
                        f"`{op.name}` in another way than its layer applies it."
                    )

    def _is_limited(self, op: Operation, norms: Mapping[nn.Parameter, float]) -> bool:
        """Whether the operation applies one of the listed weights as its layer does."""
        use = self.uses.get(self._steps[op.node]) if op.applied else None
        return use is not None and use.weight in norms


def _by_weight(layers: Iterable[Layer]) -> dict[Tensor | None, list[Layer]]:
    """For each parameter, the layers that apply the whole of it."""
    found: dict[Tensor | None, list[Layer]] = {}
    for layer in layers:
        if layer.parameter is not None and layer.third is None:
            found.setdefault(layer.parameter, []).append(layer)
    return found


def _viewed(node: fx.Node) -> tuple[fx.Node, bool]:
    """The tensor of which `node` is a copy or a transpose, and whether it is a transpose."""
    flipped = False
    while (name := operation_name(node)) in _VIEWS and node.op == "call_function":
        source = node.all_input_nodes[0]
        if name in ("t", "transpose", "permute"):
            axes: Any = node.args[1] if name == "permute" else node.args[1:] or (0, 1)
            if source.meta["val"].ndim != 2:
                break
            flipped ^= axes[0] % 2 == 1 if name == "permute" else axes[0] % 2 != axes[1] % 2
        node = source
    return node, flipped


def _factor(step: Step, transposed: bool, module: nn.Module | None, layer: Layer, p: float) -> float:
    """The most by which the step's norm can exceed that of the layer whose weight it applies; infinite if unknown."""
    declared = layer.operator
    if isinstance(step, LinearMap) and not step.operator.spatial_axes:
        return declared.matrix_ratio(step.weight, transposed, p)
    if module not in layer.users:  # elsewhere the weight may meet other statistics or input sizes than its layer's
        return inf
    if not isinstance(step, LinearMap):  # the only other step that applies a weight is BatchNorm's
        return 1.0 if declared.statistics() else inf
    operator = replace(cast(Convolution, step.operator), size=None)
    if operator == declared:
        return 1.0
    return step.padding.norm(p) if step.padding and operator.unpadded() == declared else inf


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors may share memory."""
    if a.device != b.device or a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    first, second = sorted((a, b), key=Tensor.data_ptr)
    span = 1 + sum((size - 1) * stride for size, stride in zip(first.shape, first.stride(), strict=True))
    return second.data_ptr() < first.data_ptr() + span * first.element_size()
