"""Shrink each row, column or channel that exceeds the bound, and leave the others."""

import torch
from torch import Tensor

from lipreg.internals.torch import foreach_div, foreach_max, foreach_mul_

from .base import Group, Rule


class ClipLines(Rule):
    def after_update(self, group: Group, weights: list[Tensor]) -> Tensor:
        return torch.stack(foreach_max(_clip(group, weights, settling=False)))

    def settle(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        _clip(group, weights, settling=True)


def _clip(group: Group, weights: list[Tensor], settling: bool) -> list[Tensor]:
    """Return the norms that the rows, columns or channels had before clipping."""
    lines = list(group.tracking.line_norms(group.trackers, weights))
    ratios = torch.cat([each.flatten() for each in foreach_div(lines, [member.bound for member in group.members])])
    factors = group.factors(ratios, 1.0, settling).split([each.numel() for each in lines])
    blocks = [tracker.operator.blocks(weight) for tracker, weight in zip(group.trackers, weights, strict=True)]
    foreach_mul_(blocks, [factor.view(each.shape) for factor, each in zip(factors, lines, strict=True)])
    return lines
