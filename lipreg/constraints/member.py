"""One layer under a constraint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lipreg.layers import Layer, local_part
from lipreg.norms import fingerprint, restored

if TYPE_CHECKING:
    from .rules import Rule

_STORED = ("reference", "withheld", "settled_as")


@dataclass(eq=False)
class Member:
    """One layer under a constraint.

    Attributes:
        asked: The bound as it was given, or None until the network's graph tells it.
        is_relative: Whether ``asked`` is a multiple of ``reference``.
        reference: The layer's norm at the start, once that has been taken.
        state: The rule's own numbers and tensors.
        withheld: The factor that undoes a convolution's provisional shrinking: see `Rule.settle_unsized`.
        settled_as: The weight's fingerprint and bound when it was last settled. A new input size sets that bound to
            None, so that the weight is settled again.
    """

    layer: Layer
    rule: "Rule"
    tracker: Any
    asked: Any
    is_relative: bool = False
    reference: float | None = None
    state: dict[str, Any] = field(default_factory=dict)
    withheld: float | None = None
    settled_as: tuple[int, float | None] | None = None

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
        """The absolute bound. It is infinite for a layer that starts at zero, which has no norm to be relative to."""
        if self.reference is None:
            return self.asked
        return self.asked * self.reference if self.reference else math.inf

    def undo_unsized_settling(self) -> None:
        """Undo `Rule.settle_unsized`, unless the weight has changed since.

        A checkpoint's weights get that scaling if the constraint is attached before its state, which has the sizes.
        """
        if self.tracker.needs_size and self.settled_as and self.settled_as[0] == fingerprint(self.layer.weight):
            local_part(self.parameter).mul_(self.rule.unsized_factor(self))

    def for_copy(self, layer: Layer) -> "Member":
        """The same constraint on the layer's counterpart in a copy of the model."""
        return replace(
            self, layer=layer, tracker=self.tracker.renewed(layer.operator), state={}, withheld=None, settled_as=None
        )

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _STORED} | self.tracker.state_dict() | self.state
        return {key: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for key, value in state.items()}

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        weight = self.parameter
        vars(self).update({name: stored[name] for name in _STORED})
        self.tracker.load_state_dict(stored, weight)
        former, self.state = self.state, {key: stored[key] for key in self.rule.state_keys if key in stored}
        for key, value in self.state.items():
            if isinstance(value, Tensor):
                self.state[key] = restored(value, former.get(key), weight)
