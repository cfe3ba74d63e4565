"""What a constraint remembers of each layer, and the batches in which it treats them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lipreg.layers import Layer, Size, is_sharded, updating
from lipreg.norms import Estimate, Operator, VectorOperator, at_least_single

_PLAIN_STATE = ("size", "reference", "norm", "settled")
_SAMPLED = 32


@dataclass(eq=False)
class Slot:
    """One layer under a constraint.

    Attributes:
        operator: The map whose norm is constrained.
        asked: The bound as given: a norm, or a multiple of ``reference``.
        iterative: Whether the norm is estimated rather than computed.
        needs_size: Whether the estimate waits for a convolution's input size.
        size: The largest input size so far.
        reference: The layer's norm at the start, for a relative bound.
        gain: The weight as the user or the optimizer last wrote it, divided by the stored one.
        sample: A few entries of the weight as the constraint last wrote it, by which an edit is noticed.
        norm: The estimate's value when the constraint last wrote the weight.
        settled: Whether the estimate has converged since the last update.
        raw: Whether the optimizer has the weight just now.
    """

    layer: Layer
    operator: Operator
    asked: float
    iterative: bool
    needs_size: bool
    size: Size = ()
    estimate: Estimate | None = None
    reference: float | None = None
    gain: Tensor | None = None
    sample: Tensor | None = None
    norm: float | None = None
    settled: bool = False
    raw: bool = False

    @property
    def parameter(self) -> Tensor:
        """The layer's parameter, which pruning or a parametrization may have taken away since the start."""
        if (parameter := self.layer.parameter) is None:
            raise RuntimeError(
                f"The layer {self.layer.name!r} was pruned or parametrized while under a constraint, which can then "
                "no longer hold it. Leave it out of one of the two, or prune after training."
            )
        return parameter

    @property
    def bound(self) -> float:
        """A layer that starts at zero has no scale to be relative to, and is left free."""
        if self.reference is None:
            return self.asked
        return self.asked * self.reference if self.reference else math.inf

    def resize(self, size: Size) -> None:
        """Estimate a convolution's norm on inputs of this size from now on; any size if it is empty."""
        convolution: Any = self.layer.operator
        operator = (convolution.at(size) if size else convolution).capped()
        if operator != self.operator:
            self.operator, self.estimate = operator, None
        self.size, self.needs_size = size or operator.size, False

    def state_dict(self) -> dict[str, Any]:
        tensors = {"gain": self.gain, "sample": self.sample} | (
            {"u": self.estimate.u, "v": self.estimate.v} if self.estimate else {}
        )
        state = {name: getattr(self, name) for name in _PLAIN_STATE}
        return state | {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items() if tensor is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weight = self.layer.parameter
        tensors = {
            name: value.to(weight.device, at_least_single(weight.dtype))
            for name, value in state.items()
            if isinstance(value, Tensor)
        }
        if self.size:
            self.operator, self.needs_size = self.layer.operator, True
        if state["size"]:
            self.resize(tuple(state["size"]))
        for name in _PLAIN_STATE:
            setattr(self, name, state[name])
        self.gain, self.sample, self.estimate, self.raw = tensors.get("gain"), tensors.get("sample"), None, False
        if "v" in tensors and isinstance(self.operator, VectorOperator):
            self.estimate = Estimate(self.operator, tensors["u"], tensors["v"])


def sampled(weight: Tensor) -> Tensor:
    """A view of entries from all over the weight. They show edits through ``.data``, which no version counter does."""
    return weight.as_strided((_SAMPLED,), ((weight.numel() - 1) // (_SAMPLED - 1),))


class Batch:
    """Slots that one call can treat together: they share a device, a type and a way of finding the norm."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        parameter = slots[0].layer.parameter
        self.slots = slots
        self.iterative = slots[0].iterative
        self.sharded = is_sharded(parameter)
        self.bounds = torch.tensor(
            [slot.bound for slot in slots], dtype=at_least_single(parameter.dtype), device=parameter.device
        )

    def estimates(self, weights: Sequence[Tensor]) -> list[Estimate]:
        """The slots' warm estimates, which are about to move; a new one where there is none."""
        for slot, weight in zip(self.slots, weights, strict=True):
            if slot.estimate is None and isinstance(slot.operator, VectorOperator):
                slot.estimate = Estimate.start(slot.operator, weight)
            slot.settled = False
        return [slot.estimate for slot in self.slots if slot.estimate]

    def weights(self) -> Iterator[list[Tensor]]:
        """Yield the whole weights, once. Changes to them reach the parameters."""
        if self.sharded:
            (slot,) = self.slots
            with updating(slot.layer.parameter) as whole:
                yield [slot.layer.part(whole)]
        else:
            yield [slot.layer.part(slot.layer.parameter.detach()) for slot in self.slots]


def batches(slots: Sequence[Slot]) -> list[Batch]:
    """Group the slots. A sharded weight goes alone, so that one is gathered at a time; a tied one waits its turn."""
    groups = defaultdict(list)
    uses: Counter[object] = Counter()
    for slot in slots:
        parameter = slot.layer.parameter
        uses[id(parameter), slot.layer.third] += 1
        key = (parameter.device, parameter.dtype, slot.iterative, uses[id(parameter), slot.layer.third])
        groups[slot if is_sharded(parameter) else key].append(slot)
    return [Batch(group) for group in groups.values()]
