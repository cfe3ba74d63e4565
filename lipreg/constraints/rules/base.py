"""What a rule supplies."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from lipreg.constraints.groups import Group
from lipreg.constraints.member import Member

__all__ = ["Group", "Member", "Rule"]


@dataclass(frozen=True)
class Rule(ABC):
    """A way of bringing a group's weights to their bounds, in place. What it remembers is in each member's ``state``.

    Attributes:
        strict: Whether the bound must hold after every update.
        is_approximate: Whether settling keeps the quick estimate, as Miyato's method does, unless a weight was edited.
        stored: The keys that the rule uses in ``state``.
        normalizes: Whether the optimizer works on a multiple of the weight, which `before_update` must put in place.
        convert_gradient: If given, it is called with a member, a gradient to change in place, and the weight.
    """

    strict: bool = False
    is_approximate: bool = False
    stored: ClassVar[tuple[str, ...]] = ()
    normalizes: ClassVar[bool] = False
    convert_gradient: ClassVar[Any] = None

    def before_update(self, group: Group, weights: list[Tensor]) -> None: ...  # noqa: B027

    @abstractmethod
    def after_update(self, group: Group, weights: list[Tensor]) -> Tensor:
        """Act quickly. Return one number for each weight, such as its norm, that is finite unless the weight is not."""

    @abstractmethod
    def settle(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        """Act accurately, given accurate norms."""
