"""From a trace to a graph of steps, and the bounds that follow from that graph."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from graphlib import TopologicalSorter
from typing import TypeVar

import torch
from torch import Tensor, fx

from lipreg.bounds.ellipsoid import Ellipsoid
from lipreg.bounds.rules import Formulas, Operation, translate
from lipreg.bounds.steps import Input, LinearMap, Mixture, Rearrangement, Scale, Step, Unsupported, peak
from lipreg.bounds.trace import Trace

T = TypeVar("T")

ROUNDING = 1 + 1e-11  # covers the float64 arithmetic of the bound itself


class Network:
    """The graph of the steps from the model's input to one output.

    Attributes:
        output: The last step.
        steps: All steps in order. The first is the network's input.
        sources: The nodes of the weights, buffers and further inputs on whose values the bounds depend.
    """

    def __init__(self, output: Step, sources: Iterable[fx.Node] = ()) -> None:
        self.output, self.sources = output, set(sources)
        self.steps = _ancestors(output)

    @classmethod
    def from_trace(cls, trace: Trace, further: Sequence[Tensor] | None = None) -> "Network":
        """Apply each operation's rule, then join the steps that have a tighter bound together than apart."""
        steps, operations = translated(trace, further)
        sources = (source for op in operations for source in op.sources(with_weight=True))
        return cls(_fold_scales(merge_rearrangements(steps[trace.output])), sources)

    @property
    def is_affine(self) -> bool:
        """Whether the Jacobian is the same everywhere."""
        return all(isinstance(step, Input | LinearMap | Mixture | Scale) for step in self.steps)

    @property
    def unsupported(self) -> list[str]:
        """The names of the operations that have no bound, each once."""
        return list(dict.fromkeys(step.operation for step in self.steps if isinstance(step, Unsupported)))

    def bound(self, p: float) -> float:
        """An upper bound on the Lipschitz constant."""
        if self.unsupported:
            return math.inf
        if p == 1:
            return self.weighted_l1(self.output.full(1)) * ROUNDING
        radius = self.ellipsoid.radius if p == 2 else peak(self.box)
        return math.inf if math.isnan(radius) else radius * ROUNDING

    @cached_property
    def box(self) -> Tensor:
        """An entrywise bound on the output's change, when no entry of the input changes by more than 1."""
        return self.propagate(self.steps[0].full(1), lambda step, *changes: step.forward(*changes))

    @cached_property
    def ellipsoid(self) -> Ellipsoid:
        """A set that holds the output's change, when the input changes by at most 1 in the l2 norm."""
        return self.propagate(Ellipsoid(1.0), lambda step, *changes: step.stretch(*changes))

    def weighted_l1(self, weights: Tensor) -> float:
        """A bound on sum(weights |dy|), when the input changes by at most 1 in the l1 norm."""
        pending = {self.output: weights}
        for step in reversed(self.steps[1:]):
            for source, pulled in zip(step.inputs, step.backward(pending.pop(step)), strict=True):
                pending[source] = pending.get(source, 0) + pulled
        return peak(pending[self.steps[0]])

    def propagate(self, start: T, through: Callable[..., T]) -> T:
        """Carry a value from the input, where it is `start`, to the output, by `through(step, *its inputs' values)`."""
        last_reader = {source: step for step in self.steps for source in step.inputs}
        values = {self.steps[0]: start}
        for step in self.steps[1:]:
            values[step] = through(step, *(values[source] for source in step.inputs))
            for source in step.inputs:
                if last_reader[source] is step:
                    values.pop(source, None)
        return values[self.output]


def translated(trace: Trace, further: Sequence[Tensor] | None = None) -> tuple[dict[fx.Node, Step], list[Operation]]:
    """The step for each node that depends on the input, and the operations, which record the constants used."""
    steps: dict[fx.Node, Step] = {trace.input: Input(trace.input.meta["val"].shape, trace.device)}
    constants, operations = trace.constants(torch.float64, further), []
    shared: dict[object, Step] = {}
    formulas = Formulas(steps)
    for node in trace.operations:
        operations.append(op := Operation(node, trace, steps, constants, shared))
        step = translate(op)
        steps[node] = formulas.activation(op, step) or step
    if trace.output not in steps:
        raise ValueError("The model's output does not depend on its input.")
    return steps, operations


def _ancestors(last: Step, through: type[Step] = Step) -> list[Step]:
    """The steps that lead to `last`, and `last`, in order. Only the inputs of `through` steps are followed."""
    graph: dict[Step, list[Step]] = {}
    pending = [last]
    while pending:
        if (step := pending.pop()) not in graph:
            graph[step] = step.inputs if isinstance(step, through) else []
            pending.extend(graph[step])
    return list(TopologicalSorter(graph).static_order())


def merge_rearrangements(output: Step) -> Step:
    """Make one step of each run of rearrangements that leads to `output`, and return the new output."""
    merged: dict[Step, Step] = {}
    steps = _ancestors(output)
    ends = [output, *(source for step in steps if not isinstance(step, Rearrangement) for source in step.inputs)]
    for end in ends:
        if isinstance(end, Rearrangement) and end not in merged:
            merged[end] = _merged(end)
    for step in steps:
        if not isinstance(step, Rearrangement):
            step.inputs = [merged.get(source, source) for source in step.inputs]
    return merged.get(output, output)


def _merged(end: Rearrangement) -> Step:
    """One step for `end` and all rearrangements directly before it."""
    run = _ancestors(end, through=Rearrangement)
    members = [step for step in run if isinstance(step, Rearrangement)]
    sources = [step for step in run if not isinstance(step, Rearrangement)]

    def function(*tensors: Tensor) -> Tensor:
        values = dict(zip(sources, tensors, strict=True))
        for member in members:
            values[member] = member.function(*(values[source] for source in member.inputs))
        return values[end]

    merged = Rearrangement(sources, end, function)
    merged.name, merged.operation = end.name, end.operation
    return merged


def _fold_scales(output: Step) -> Step:
    """Multiply BatchNorm, or any other gain per channel, into the layer before it."""
    steps = _ancestors(output)
    readers = Counter(source for step in steps for source in step.inputs)
    folded: dict[Step, Step] = {}
    for step in steps:
        sole_reader = all(readers[source] == 1 for source in step.inputs)  # else another step needs the unscaled result
        step.inputs = [folded.get(source, source) for source in step.inputs]
        if isinstance(step, Scale) and sole_reader and isinstance(layer := step.inputs[0], LinearMap):
            gain = step.gain_along(layer.axis)
            if gain is not None:
                layer.weight = layer.operator.with_scaled_outputs(layer.weight, gain)
                layer.name = " + ".join(dict.fromkeys(filter(None, [layer.name, step.name])))
                layer.operation += f" + {step.operation}"
                folded[step] = layer
    return folded.get(output, output)
