"""Hold a layer with LoRA to its bound by shrinking the adapter alone.

The norm of ``W + t B A`` is convex in ``t``, so it lies below the chord from ``t = 0`` to ``t = 1``. The factor is the
``t`` at which that chord meets the bound.
"""

from torch import Tensor

from lipreg.layers import local_part

from .base import Group, Member, Rule


class ShrinkAdapter(Rule):
    state_keys = ("frozen_norm",)

    def after_update(self, group: Group, weights: list[Tensor]) -> Tensor:
        _shrink(group, norms := group.follow(weights), settling=False)
        return norms

    def settle(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        (member,) = group.members
        tracker = member.tracker.renewed(member.layer.operator)
        frozen_norm = tracker.converge([tracker], [member.layer.frozen_weight])  # type: ignore[attr-defined]
        group.replicas.broadcast([frozen_norm])
        if member.bound <= 1.0001 * frozen_norm.item():
            raise ValueError(
                f"The bound on {member.layer.name!r}, {member.bound:.4g}, is not above its frozen weight's norm, "
                f"{frozen_norm.item():.4g}, so its LoRA adapter has no room to learn. Use a larger one, such as "
                "`bound=1.1, relative=True`."
            )
        member.state["frozen_norm"] = frozen_norm.item()
        _shrink(group, norms, settling=True)

    def settle_unsized(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        """The adapter waits for the input size: the frozen weight alone could exceed the bound for every size."""

    def mark_settled(self, member: Member, weight: Tensor) -> None:
        super().mark_settled(member, member.layer.weight)  # `weight` was merged before the adapter shrank


def _shrink(group: Group, norms: Tensor, settling: bool) -> None:
    (member,) = group.members
    base = member.state["frozen_norm"]
    (factor,) = group.factors((norms - base).clamp_min_(0), group.bounds - base, settling)
    for tensor in member.layer.factors:
        local_part(tensor).mul_(factor)
