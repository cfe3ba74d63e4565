"""Clipping a matrix's singular values in a warm-started block Krylov subspace.

An update raises few singular values by much, so a large matrix is clipped only near its *block*: a few approximate
leading singular vectors, kept from update to update. Audits set the block's size, and clip in a larger subspace when
the norm is still too high.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor

from .clipping import clip_exactly_, clip_within_
from .lanczos import noise
from .operators import Dense
from .precision import restored
from .trackers import IterativeTracker

_FEW_ROWS = 64  # up to here, clipping the whole matrix costs no more than a block does
_ROWS_PER_STEP = 4  # the block's size, for each Lanczos step that the pace allows
_FEW_DIRECTIONS = 32  # smaller subspaces are padded into one batch, as the calls cost more than the arithmetic
_FIRST_CATCH_UP = 32  # the size of the first block that is tried on an excess which an audit has found
_ROWS_PER_CATCH_UP = 12  # the exact clip is as quick as a block with more than 1/12 of the matrix's rows
_TOLERATED = 0.01  # an audit leaves an excess of this share alone


class BlockTracker(IterativeTracker):
    """Beside its estimate, it keeps orthonormal rows that span the directions which last exceeded the bound."""

    operator: Dense
    block: Tensor | None = None

    @classmethod
    def clip_(cls, trackers: Sequence[Self], weights: Sequence[Tensor], bounds: Tensor) -> Tensor:
        """Clip after an update. Return how much was taken from each weight, which is NaN for one that is not finite."""
        cls.estimates(trackers, weights)  # a new estimate resets the pace, so start them before any update is counted
        taken: dict[int, Tensor] = {}
        by_size = defaultdict(list)  # matrices whose subspaces have one size are batched
        for index, (tracker, weight) in enumerate(zip(trackers, weights, strict=True)):
            rows = tracker._rows(weight)
            directions = rows if rows <= _FEW_ROWS else 2 * tracker._fit_block(weight, rows)
            by_size[max(directions, _FEW_DIRECTIONS)].append(index)
        for indices in by_size.values():
            with ExitStack() as edits:
                matrices = [edits.enter_context(trackers[i].operator.editing(weights[i])) for i in indices]
                limits = bounds if len(by_size) == 1 else torch.stack([bounds[i] for i in indices])
                amounts = clip_within_(matrices, [trackers[i].block for i in indices], limits)
            taken.update(zip(indices, amounts.unbind(), strict=True))
        amounts = torch.stack([taken[index] for index in range(len(weights))])
        paces = {index: tracker.pace for index, tracker in enumerate(trackers) if tracker.block is not None}
        # Adam's second update is the first to raise many singular values at once, so it is audited too.
        if due := [index for index, pace in paces.items() if pace.count_update() or pace.updates == 2]:
            norms = cls.audit([trackers[i] for i in due], [weights[i] for i in due])
            table = torch.stack([norms, bounds[due], amounts[due]], 1).tolist()
            for index, (norm, bound, amount) in zip(due, table, strict=True):
                trackers[index].pace.adjust(miss=norm / bound - 1, drift=amount / 10, sample=[])
                if norm / bound - 1 > _TOLERATED:
                    trackers[index]._catch_up_(weights[index], bound)
        return amounts

    def _catch_up_(self, weight: Tensor, bound: float) -> None:
        """Clip within ever larger blocks until the norm is within tolerance, or exactly if that is as quick."""
        block, rows = self.block, self._rows(weight)
        assert block is not None
        size, kept = max(_FIRST_CATCH_UP, len(block)), len(block)
        while size * _ROWS_PER_CATCH_UP <= rows:
            block = _resized(block, size, rows, weight)
            with self.operator.editing(weight) as matrix:
                for _ in range(2):  # the first round turns the new, random rows towards the excess
                    clip_within_([matrix], [block], block.new_tensor([bound]))
            if self.audit([self], [weight]).item() / bound - 1 <= _TOLERATED:
                self.block = block[:kept].clone()
                return
            size *= 2
        self.clip_exactly_(weight, bound)

    def clip_exactly_(self, weight: Tensor, bound: float) -> float:
        with self.operator.editing(weight) as matrix:
            return clip_exactly_(matrix, bound)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"block": self.block}

    def load_state_dict(self, state: Mapping[str, Any], weight: Tensor) -> None:
        super().load_state_dict(state, weight)
        block = state.get("block")
        self.block = None if block is None else restored(block, self.block, weight)

    def _rows(self, weight: Tensor) -> int:
        """The shorter side of the weight's matrix, which is the length of the block's vectors."""
        return min(self.operator.output_dimension(weight), self.operator.input_dimension(weight))

    def _fit_block(self, weight: Tensor, rows: int) -> int:
        """Give the block the size that the pace calls for, and return that size."""
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "l2 clipping of a wide layer adapts its effort as it goes, so no CUDA graph can hold it."
            )
        size = min(_ROWS_PER_STEP * max(2, self.steps), rows // 2)
        if self.block is None or len(self.block) != size:
            self.block = _resized(self.block, size, rows, weight)
        return size


def _resized(block: Tensor | None, size: int, rows: int, weight: Tensor) -> Tensor:
    """The block cut to this size, or filled up with random rows."""
    spanning = noise(size * rows, weight).view(size, rows)
    spanning = spanning if block is None else torch.cat([block, spanning])[:size]
    return torch.linalg.qr(spanning.T).Q.T.contiguous()
