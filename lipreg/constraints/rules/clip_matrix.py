"""Lower each singular value of a dense layer that exceeds the bound, and leave the others.

An update raises few of them by much, so a large matrix is clipped within a block of leading directions that follows the
weight. The tracker's audits set the size of that block, and clip exactly when too much has been missed.
"""

from collections import defaultdict
from contextlib import ExitStack

import torch
from torch import Tensor

from lipreg.constraints.groups import Group
from lipreg.constraints.member import Member
from lipreg.norms import clip_exactly_, clip_leading_, clip_whole_, noise

from .base import Rule

_FEW_ROWS = 64  # up to here, clipping the whole matrix costs no more than a block does
_ROWS_PER_STEP = 4  # the block's size, for each unit of the tracker's effort
_TOLERATED = 1.01  # an audit leaves a norm alone that is within this many times the bound


class ClipMatrix(Rule):
    stored = ("block",)

    def after_update(self, group: Group, weights: list[Tensor]) -> Tensor:
        found, by_shape = {}, defaultdict(list)
        for index, (member, weight) in enumerate(zip(group.members, weights, strict=True)):
            rows = min(outputs := member.tracker.operator.output_dimension(weight), weight.numel() // outputs)
            if self.strict:
                found[index] = group.bounds.new_tensor(_clip_exactly(group, member, weight))
            else:
                by_shape[(rows, 0) if rows <= _FEW_ROWS else (0, len(_block(member, weight, rows)))].append(index)
        for (_, block_size), indices in by_shape.items():
            members, bounds = [group.members[i] for i in indices], torch.stack([group.bounds[i] for i in indices])
            with ExitStack() as edits:
                matrices = [edits.enter_context(group.trackers[i].operator.editing(weights[i])) for i in indices]
                if block_size:
                    sizes = clip_leading_(
                        matrices, [member.state["block"] for member in members], bounds * group.margin
                    )
                else:
                    sizes = clip_whole_(matrices, bounds * group.margin)
            found.update(zip(indices, sizes.unbind(), strict=True))
        _audit(
            group,
            {m: w for m, w in zip(group.members, weights, strict=True) if m.state and m.tracker.pace.count_update()},
        )
        group.replicas.share(weights)
        return torch.stack([found[index] for index in range(len(weights))])

    def settle(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        factors = group.factors(norms, group.bounds, settling=True).tolist()
        for member, weight, factor in zip(group.members, weights, factors, strict=True):
            if 0.995 < factor < 1 and weight.numel() > 2**18 and not self.strict:  # not worth a decomposition
                weight.mul_(factor)
            elif factor < 1 or self.strict:
                _clip_exactly(group, member, weight)
        group.replicas.share(weights)


def _block(member: Member, weight: Tensor, rows: int) -> Tensor:
    """The member's block, grown with random rows or cut to the size that its effort calls for."""
    size = min(_ROWS_PER_STEP * member.tracker.pace.steps, rows // 2)
    if len(block := member.state.get("block", ())) != size:
        spanning = torch.cat([*[block] * bool(len(block)), noise(size * rows, weight).view(size, rows)])[:size]
        member.state["block"] = torch.linalg.qr(spanning.T).Q.T.contiguous()
    return member.state["block"]


def _audit(group: Group, due: dict[Member, Tensor]) -> None:
    norms = group.tracking.audit([member.tracker for member in due], list(due.values())).tolist() if due else []
    for (member, weight), norm in zip(due.items(), norms, strict=True):
        member.tracker.pace.adjust(miss=max(norm / member.bound - 1, 0), drift=1)
        if norm > _TOLERATED * member.bound:
            _clip_exactly(group, member, weight)


def _clip_exactly(group: Group, member: Member, weight: Tensor) -> float:
    with member.tracker.operator.editing(weight) as matrix:
        return clip_exactly_(matrix, member.bound * group.margin)
