"""One operation of a traced graph, as a rule sees it, and the table of rules."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from lipreg.bounds.steps import Mixture, Rearrangement, Step, Unsupported
from lipreg.bounds.trace import Trace, module_name, operation_name
from lipreg.internals.torch import schema_of
from lipreg.norms import per_axis


class NoBound(Exception):
    """Raised in a rule that does not cover the arguments at hand."""


class Operation:
    """An operation and its arguments, by their names in its ATen schema.

    An argument *varies* if it depends on the network's input, and is a *constant* otherwise. A rule gets varying
    arguments from `step`, `operand` or `steps`, and constants from `op[name]`. If it asks for the wrong kind, or
    ignores a varying argument, the operation counts as unsupported, so a rule need not check for either. A rule may
    return the step of an argument only if the result has the same values as that argument.

    Attributes:
        is_builtin: Whether it is an ATen operation whose result is floating-point and has a fixed shape.
        result: A tensor with the shape and device of the (first) result.
        varying: The step behind each argument that depends on the input.
        untaken: The names of the varying arguments that the rule has not accounted for.
        shared: A cache for the whole graph, in which a maximum and a minimum of the same entries find one sort.
        applied: The argument that the rule has taken as a layer's `weight`.
        transposed: Whether that argument is a matrix with its outputs last.
    """

    def __init__(
        self,
        node: fx.Node,
        trace: Trace,
        steps: Mapping[fx.Node, Step],
        constants: Mapping[fx.Node, Any],
        shared: dict[Any, Step],
    ) -> None:
        self.node, self.trace, self._constants, self.shared = node, trace, constants, shared
        self.name = operation_name(node)
        self.is_builtin = getattr(node.target, "namespace", "aten") == "aten" and _is_real(node)
        self.varying = {source: steps[source] for source in node.all_input_nodes if source in steps}
        self.result = torch.empty((), device=trace.device).expand(_first_result(node).shape if _is_real(node) else 0)
        schema = schema_of(node.target)
        defaults = {each.name: each.default_value for each in schema.arguments} if schema else {"self": None}
        self._arguments: dict[str, Any] = {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}
        self.untaken = set(filter(self.varies, self._arguments))
        self.applied: fx.Node | None = None
        self.transposed = False
        self._read: set[fx.Node] = set()

    def __getitem__(self, name: str) -> Any:
        """The value of a constant argument."""
        if self.varies(name):
            raise NoBound
        return fx.map_arg(self._arguments[name], self.constant)

    def __contains__(self, name: str) -> bool:
        """Whether this overload has the argument, and it is not None."""
        return self._arguments.get(name) is not None

    def get(self, name: str, default: Any) -> Any:
        """The value of a constant argument, or `default` if it is not given."""
        return default if self._arguments.get(name) is None else self[name]

    def constant(self, node: fx.Node) -> Any:
        """The value of a node that does not depend on the network's input."""
        self._read.add(node)
        return self._constants[node]

    def finite(self, name: str) -> Any:
        """The value of a constant factor. One with NaN or infinity in it has no bound."""
        return _finite(self[name])

    def weight(self, name: str, transposed: bool = False) -> Tensor:
        """The constant argument that the step applies as a layer, with a matrix's outputs first."""
        if self.varies(name):
            raise NoBound
        self.applied, self.transposed = self._arguments[name], transposed
        weight = _finite(self._constants[self._arguments[name]])
        return weight.T if transposed else weight

    def argument(self, name: str) -> fx.Node:
        """The node of a tensor argument."""
        return self._arguments[name]

    def depend_on(self, others: Iterable["Operation"]) -> None:
        """Add the constants that these operations have read to this one's `sources`."""
        self._read = self._read.union(*(other._read for other in others))

    def sources(self, with_weight: bool) -> set[fx.Node]:
        """The weights, buffers and further inputs on whose values the step's norm depends. A bias is not among them.

        Args:
            with_weight: Whether to count the argument that the rule has taken through `weight`.
        """
        nodes = self._read | ({self.applied} if with_weight and self.applied else set())
        return {source for node in nodes for source in self.trace.sources[node]}

    def per_axis(self, name: str, axes: int) -> tuple[int, ...]:
        """A setting such as a stride, which may be given once for all axes."""
        return per_axis(self[name], axes)

    def varies(self, name: str) -> bool:
        """Whether an argument depends on the network's input."""
        return any(source in self.varying for source in arguments_in(self._arguments[name]))

    def step(self, name: str | None = None) -> Step:
        """The step behind a varying argument, by default the first one."""
        name = name or next(iter(self._arguments))
        node = self._arguments[name]
        if not isinstance(node, fx.Node) or node not in self.varying or not _is_real(node):
            raise NoBound
        self.untaken.discard(name)
        return self.varying[node]

    def operand(self, name: str | None = None) -> Step:
        """Like `step`, broadcast to the shape of the result."""
        step, shape = self.step(name), self.result.shape
        return step if step.shape == shape else Rearrangement([step], self.result, lambda x: x.expand(shape))

    def steps(self) -> list[Step]:
        """The steps behind all varying arguments."""
        if not all(map(_is_real, self.varying)):
            raise NoBound
        self.untaken.clear()
        return list(self.varying.values())

    def function(self, constant: Callable[[fx.Node], Any] | None = None) -> Callable[..., Any]:
        """The operation as a function of `steps()`, with the values that `constant` gives for its other tensors."""
        value_of = constant or self.constant
        fixed = {node: value_of(node) for node in self.node.all_input_nodes if node not in self.varying}
        return lambda *values: self.trace.execute(
            self.node, fixed | dict(zip(self.varying, values, strict=True)), torch.float64
        )

    def linear(self, kind: type[Mixture] = Mixture, constant: Callable[[fx.Node], Any] | None = None) -> Mixture:
        """The step for an operation that is affine in `steps()`, with coefficients of one sign.

        `constant` gives the values of its other tensors. By default, floating-point ones count as offsets and are 0.
        """

        def without_offsets(node: fx.Node) -> Any:
            return torch.zeros_like(self._constants[node]) if _is_real(node) else self.constant(node)

        step = kind(self.steps(), self.result, self.function(constant or without_offsets))
        if not step.has_true_adjoint():
            raise NoBound
        return step


Rule = Callable[[Operation], Step]
RULES: dict[str, Rule] = {}


def rule(*operations: str) -> Callable[[Rule], Rule]:
    """Register a function as the rule for the ATen operations of these names."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


def translate(op: Operation) -> Step:
    """The step for an operation: by its rule, or else `Unsupported`."""
    try:
        if not (op.is_builtin and op.name in RULES):
            raise NoBound
        step = RULES[op.name](op)
        if op.untaken:
            raise NoBound
    except NoBound:
        step = Unsupported(list(op.varying.values()), op.result)
    # A rule may return one of its arguments, which keeps its name, or a chain of several new steps.
    unnamed = [step]
    while unnamed:
        if not (new := unnamed.pop()).operation:
            new.node, new.name, new.operation = op.node, module_name(op.node), _label(op.node)
            unnamed.extend(new.inputs)
    return step


def arguments_in(arguments: Any) -> list[fx.Node]:
    """The nodes in nested lists of arguments, each as often as it occurs."""
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    return nodes


def _finite(value: Any) -> Any:
    if not torch.as_tensor(value, dtype=torch.float64).isfinite().all():
        raise NoBound
    return value


def _label(node: Any) -> str:
    name = operation_name(node)
    if name == "getitem":
        return _label(node.args[0])
    if isinstance(result := _first_result(node), Tensor) and result.is_complex():
        return f"complex {name}"
    return "batch_norm" if "batch_norm" in name else name.lstrip("_").removeprefix("native_")


def _first_result(node: fx.Node) -> Any:
    result = node.meta.get("val")
    return result[0] if isinstance(result, tuple | list) else result


def _is_real(node: fx.Node) -> bool:
    """Whether the result is a floating-point tensor whose shape does not depend on the data."""
    first = _first_result(node)
    return isinstance(first, Tensor) and first.is_floating_point() and all(type(size) is int for size in first.shape)
