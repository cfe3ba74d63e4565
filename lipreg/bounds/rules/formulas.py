"""Entrywise functions that are written as a formula, such as `x * sigmoid(a * x)`: each becomes one activation."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, fx

from lipreg.bounds.intervals import Enclosure, slope_range
from lipreg.bounds.rules.operation import Operation
from lipreg.bounds.steps import Activation, Step, Unsupported
from lipreg.bounds.trace import module_name

_MAX_VARIANTS = 2048  # different values of the constants, such as a learned factor for each channel

_BINARY: dict[str, Callable[[Enclosure, Enclosure, float], Enclosure]] = {
    "add": lambda a, b, alpha: a.plus(b.scaled(alpha)),
    "sub": lambda a, b, alpha: a.plus(b.scaled(-alpha)),
    "rsub": lambda a, b, alpha: b.plus(a.scaled(-alpha)),
    "mul": lambda a, b, _: a.times(b),
    "div": lambda a, b, _: a.times(b.then(torch.reciprocal, 0)),
    "maximum": lambda a, b, _: a.maximum(b),
    "minimum": lambda a, b, _: a.scaled(-1).maximum(b.scaled(-1)).scaled(-1),
}
_BINARY |= {"max": _BINARY["maximum"], "min": _BINARY["minimum"]}

# On either side of 0, these functions and their slopes are monotonic. The first kind have no bound by themselves.
_STEEP = {"pow", "square", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p"}
_GENTLE = {"abs", "asinh", "atan", "elu", "erf", "leaky_relu", "log_sigmoid", "relu", "sigmoid", "softplus"}
_GENTLE |= {"tanh", "neg", "alias", "clone", "detach", "_to_copy"}
# These are flat outside of one interval, and straight within it.
_CLAMPS: dict[str, Callable[[Operation], list[float]]] = {
    "hardsigmoid": lambda op: [-3, 3],
    "relu6": lambda op: [0, 6],
    "hardtanh": lambda op: [op["min_val"], op["max_val"]],
    **dict.fromkeys(
        ("clamp", "clamp_min", "clamp_max", "clip"), lambda op: [op[end] for end in ("min", "max") if end in op]
    ),
}
_PERIODIC = {"sin", "cos"}


class Formulas:
    """Sees the operations of a graph in order, and finds those that end a formula in a single tensor."""

    def __init__(self, steps: Mapping[fx.Node, Step]) -> None:
        self._steps = steps
        self._entrywise: dict[fx.Node, Operation] = {}
        self._unbounded: set[fx.Node] = set()  # entrywise results that have no bound unless a later formula has one

    def activation(self, op: Operation, step: Step) -> Step | None:
        """An activation to take the place of `step`, which the operation's own rule gave, if it is better."""
        if not _is_entrywise(op, step):
            return None
        self._entrywise[op.node] = op
        needed = isinstance(step, Unsupported) or not self._unbounded.isdisjoint(op.varying)
        if not needed and len(op.varying) < 2:
            return None
        for variable, terms in self._formulas(op):
            # The rules keep a gain for each entry, where an activation has only the largest.
            if variable not in self._unbounded and (slopes := _slopes(variable, terms, _MAX_VARIANTS if needed else 1)):
                op.depend_on(terms)
                activation = Activation(self._steps[variable], *slopes)
                activation.name, activation.operation = module_name(op.node), "entrywise"
                return activation
            if not needed:
                return None
        if needed:
            self._unbounded.add(op.node)
        return None

    def _formulas(self, last: Operation) -> Iterator[tuple[fx.Node, list[Operation]]]:
        """Each tensor of which the result is an entrywise function, the nearest first, with the operations between."""
        terms: list[Operation] = []
        needs = {last.node}
        while (node := max(needs)) in self._entrywise:  # nodes compare by their order in the graph
            terms.insert(0, self._entrywise[node])
            needs = needs - {node} | terms[0].varying.keys()
            if len(needs) == 1:
                yield max(needs), terms


def _is_entrywise(op: Operation, step: Step) -> bool:
    if not op.is_builtin or not op.varying or any(x.shape != op.result.shape for x in op.varying.values()):
        return False
    if op.name in _BINARY:
        return "other" in op and "rounding_mode" not in op
    if op.name in _STEEP:
        return len(op.node.all_input_nodes) == 1
    known = op.name in _GENTLE | _PERIODIC | _CLAMPS.keys()
    return known and len(op.node.all_input_nodes) == 1 and not isinstance(step, Unsupported)


def _slopes(variable: fx.Node, terms: list[Operation], max_variants: int) -> tuple[float, float] | None:
    """The range of the formula's slopes, over all entries."""
    constants = {
        (op.node, name): torch.as_tensor(op[name], dtype=torch.float64, device="cpu")
        for op in terms
        for name in ("self", "other")
        if op.name in _BINARY and not op.varies(name)
    }
    table = torch.stack(torch.broadcast_tensors(torch.zeros(()), *constants.values()), -1)
    table = table.reshape(-1, 1 + len(constants)).unique(dim=0)[:, 1:]
    if len(table) > max_variants:
        return None

    def formula(x: Enclosure, variant: Tensor) -> Enclosure:
        fixed = dict(zip(constants, map(Enclosure.constant, table[variant].T), strict=True))
        results = {variable: x}
        for op in terms:
            if op.name in _BINARY:
                a, b = (fixed.get((op.node, name)) or results[op.argument(name)] for name in ("self", "other"))
                results[op.node] = _BINARY[op.name](a, b, op.get("alpha", 1))
            else:
                results[op.node] = _unary(op, results[op.node.all_input_nodes[0]])
        return results[terms[-1].node]

    return slope_range(formula, len(table))


def _unary(op: Operation, x: Enclosure) -> Enclosure:
    function = op.function()
    if op.name in _PERIODIC:
        return x.then_periodic(function)
    return x.then(function, *(_CLAMPS[op.name](op) if op.name in _CLAMPS else [0]))
