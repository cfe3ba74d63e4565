"""Lower each singular value of a dense layer that exceeds the bound, and leave the others."""

from torch import Tensor

from .base import Group, Rule


class ClipMatrix(Rule):
    def after_update(self, group: Group, weights: list[Tensor]) -> Tensor:
        if self.strict:
            pairs = zip(group.members, weights, strict=True)
            found = group.bounds.new_tensor([m.tracker.clip_exactly_(w, m.bound * group.margin) for m, w in pairs])
        else:
            found = group.tracking.clip_(group.trackers, weights, group.bounds * group.margin)
        group.replicas.broadcast(weights)
        return found

    def settle(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        factors = group.factors(norms, group.bounds, settling=True).tolist()
        for member, weight, factor in zip(group.members, weights, factors, strict=True):
            if 0.995 < factor < 1 and weight.numel() > 2**18 and not self.strict:  # not worth a decomposition
                weight.mul_(factor)
            elif factor < 1 or self.strict:
                member.tracker.clip_exactly_(weight, member.bound * group.margin)
        group.replicas.broadcast(weights)
