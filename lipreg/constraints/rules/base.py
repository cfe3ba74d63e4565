"""What a rule supplies."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lipreg.constraints.groups import Group
from lipreg.constraints.member import Member
from lipreg.norms import fingerprint

__all__ = ["Group", "Member", "Rule"]


@dataclass(frozen=True)
class Rule(ABC):
    """A way of bringing a group's weights to their bounds, in place. What it remembers is in each member's ``state``.

    Attributes:
        strict: Whether the bound must hold after every update.
        state_keys: The keys that the rule uses in ``state``.
        normalizes: Whether the optimizer works on a multiple of the weight, which `before_update` must put in place.
        convert_gradient: If given, it is called with a member, a gradient to change in place, and the weight.
    """

    strict: bool = False
    state_keys: ClassVar[tuple[str, ...]] = ()
    normalizes: ClassVar[bool] = False
    convert_gradient: ClassVar[Any] = None

    def before_update(self, group: Group, weights: list[Tensor]) -> None: ...  # noqa: B027

    @abstractmethod
    def after_update(self, group: Group, weights: list[Tensor]) -> Tensor:
        """Impose the bounds, trusting the trackers' estimates.

        Returns:
            One number for each weight, such as its norm, that is finite unless the weight is not.
        """

    @abstractmethod
    def settle(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        """Impose the bounds accurately, given the converged norms."""

    def settle_unsized(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        """Settle convolutions whose input size is not known yet, given norms that hold for every size.

        Those norms are higher than the real ones, so the shrinking is provisional: each member keeps the factor that
        undoes it, which is applied when the weight is next settled.
        """
        bounds = group.bounds.masked_fill(group.bounds == 0, torch.inf)
        norms = torch.ones_like(norms) if group.members[0].is_relative else norms
        factors = group.factors(norms, bounds, settling=True).tolist()
        for member, weight, factor in zip(group.members, weights, factors, strict=True):
            weight.mul_(factor)
            member.withheld = 1 / factor if factor else None

    def unsized_factor(self, member: Member) -> Tensor | float:
        """The factor that undoes `settle_unsized`."""
        return member.withheld or 1

    def is_settled(self, member: Member, weight: Tensor) -> bool:
        """Whether settling may skip the weight. An exact norm is cheap, so its weight is never skipped."""
        return member.tracker.is_iterative and member.settled_as == (fingerprint(weight), member.bound)

    def mark_settled(self, member: Member, weight: Tensor) -> None:
        member.settled_as = fingerprint(weight), member.bound
