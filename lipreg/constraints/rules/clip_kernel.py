"""Clip a convolution in l2.

Clipping its singular values exactly would need a larger kernel. So a *cut* lowers the largest singular value by the
smallest change to the kernel that does it, and any excess that remains is removed by rescaling.
"""

import torch
from torch import Tensor

from lipreg.norms import inner_product, refine

from .base import Group, Rule

_MOST_CUTS = 100


class ClipKernel(Rule):
    def after_update(self, group: Group, weights: list[Tensor]) -> Tensor:
        _cut(group, weights, group.tracking.quick(group.trackers, weights))
        group.rescale_(weights, norms := group.follow(weights))
        group.replicas.broadcast(weights)
        return norms

    def settle(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        for member, weight, norm in zip(group.members, weights, norms.split(1), strict=True):
            alone = Group([member], group.replicas)
            if norm > 1.005 * member.bound:
                for _ in range(_MOST_CUTS):
                    if not (norm := refine([member.tracker.estimate], [weight], 8)) > 1.005 * member.bound:
                        break
                    _cut(alone, [weight], norm)
                norm = group.tracking.converge(alone.trackers, [weight])
            alone.rescale_([weight], norm, settling=True)
        group.replicas.broadcast(weights)


def _cut(group: Group, weights: list[Tensor], norms: Tensor) -> None:
    """Lower each ``u^T A v`` to its bound."""
    excesses = (norms - group.bounds).clamp_min_(0).nan_to_num_(0).unbind()
    for tracker, weight, excess in zip(group.trackers, weights, excesses, strict=True):
        direction = tracker.estimate.direction(weight)
        length = inner_product(direction, direction).clamp_min_(torch.finfo(excess.dtype).tiny)
        weight.addcmul_(direction, excess / length, value=-1)
