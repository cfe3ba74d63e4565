"""Entrywise functions that are written as a formula, such as `x * sigmoid(a * x)`: each becomes one activation."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, fx

from lipreg.bounds.intervals import Enclosure, slope_range
from lipreg.bounds.rules.entrywise import IDENTITIES
from lipreg.bounds.rules.operation import Operation, arguments_in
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

# On either side of 0, these functions and their slopes are monotonic. The steep ones have no rule: their slopes are
# unbounded, unless the rest of a formula tames them, as in exp(-x^2).
_STEEP = {"pow", "square", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p"}
_GENTLE = {"abs", "asinh", "atan", "elu", "erf", "leaky_relu", "log_sigmoid", "relu", "sigmoid", "softplus"}
_GENTLE |= {"tanh", "neg"}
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
_AFFINE = {"add", "sub", "rsub", "mul", "div", "neg", *IDENTITIES}  # affine whenever their rules give a bound


class Formulas:
    """Finds the operations whose result is an entrywise function of one earlier tensor. Give it all, in graph order."""

    def __init__(self, steps: Mapping[fx.Node, Step]) -> None:
        self._steps = steps
        self._entrywise: dict[fx.Node, Operation] = {}
        self._unbounded: set[fx.Node] = set()  # entrywise results with no bound, which a longer formula may still have

    def activation(self, op: Operation, step: Step) -> Step | None:
        """One activation for the formula that ends in `op`, or None to keep `step`, which the operation's rule gave.

        A formula is used where the rules give no bound, or where two branches of one tensor meet, as in max(x, 0.1 x).
        """
        if not _is_entrywise(op, step):
            return None
        self._entrywise[op.node] = op
        needed = isinstance(step, Unsupported) or not self._unbounded.isdisjoint(op.varying)
        if needed:
            for variable, terms in self._formulas(op):
                if variable not in self._unbounded and (activation := self._joined(variable, terms, _MAX_VARIANTS)):
                    return activation
            self._unbounded.add(op.node)
        elif len(op.varying) > 1 and (nearest := next(self._formulas(op), None)):
            # An activation has one range of slopes for all entries. The rules keep a gain for each entry, so they are
            # kept for an affine formula, and for one whose constants differ between entries.
            return None if all(term.name in _AFFINE for term in nearest[1]) else self._joined(*nearest, max_variants=1)
        return None

    def _joined(self, variable: fx.Node, terms: list[Operation], max_variants: int) -> Step | None:
        """The activation that stands for the terms, if their slopes are bounded."""
        if not (slopes := _slopes(variable, terms, max_variants)):
            return None
        terms[-1].depend_on(terms)
        activation = Activation(self._steps[variable], *slopes)
        activation.name, activation.operation = module_name(terms[-1].node), "entrywise"
        return activation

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
    has_rule = op.name in _GENTLE | _PERIODIC | IDENTITIES | _CLAMPS.keys() and not isinstance(step, Unsupported)
    return (has_rule or op.name in _STEEP) and len(arguments_in((op.node.args, op.node.kwargs))) == 1


def _slopes(variable: fx.Node, terms: list[Operation], max_variants: int) -> tuple[float, float] | None:
    """The range of the formula's slopes over all entries. A variant is one combination of its constants' values."""
    constants = {
        (op.node, name): torch.as_tensor(op[name], dtype=torch.float64, device="cpu")
        for op in terms
        for name in ("self", "other")
        if op.name in _BINARY and not op.varies(name)
    }
    columns = torch.broadcast_tensors(torch.zeros(()), *constants.values())  # the zero gives a row if there is none
    table = torch.stack([column.flatten() for column in columns], 1).unique(dim=0)[:, 1:]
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
    if op.name in IDENTITIES:
        return x
    function = op.function()
    if op.name in _PERIODIC:
        return x.then_periodic(function)
    return x.then(function, *(_CLAMPS[op.name](op) if op.name in _CLAMPS else [0]))
