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
        if due := [i for i, member in enumerate(group.members) if member.state and member.tracker.pace.count_update()]:
            norms = group.tracking.audit([group.trackers[i] for i in due], [weights[i] for i in due])
            taken = torch.stack([found[i] for i in due])
            for i, norm, amount in zip(due, norms.tolist(), taken.tolist(), strict=True):
                excess = norm / group.members[i].bound - 1
                group.trackers[i].pace.adjust(miss=excess, drift=amount / 10, sample=[])
                if excess > 0.01:
                    _clip_exactly(group, group.members[i], weights[i])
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
    size = min(_ROWS_PER_STEP * max(2, member.tracker.steps), rows // 2)
    if len(block := member.state.get("block", ())) != size:
        spanning = torch.cat([*[block] * bool(len(block)), noise(size * rows, weight).view(size, rows)])[:size]
        member.state["block"] = torch.linalg.qr(spanning.T).Q.T.contiguous()
    return member.state["block"]


def _clip_exactly(group: Group, member: Member, weight: Tensor) -> float:
    with member.tracker.operator.editing(weight) as matrix:
        return clip_exactly_(matrix, member.bound * group.margin)
