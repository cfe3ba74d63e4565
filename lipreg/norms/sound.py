"""An l2 norm that is proved at every update, for ``strict=True``."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from .kernels import largest_entry
from .operators import VectorOperator
from .precision import widened
from .spectrum import as_wide
from .trackers import IterativeTracker

_SLACK = 1.0005  # half of the 0.1% that is promised; the rest covers rounding the rescaled weight
_FEW_ROWS = 96  # up to here an eigendecomposition is quicker than an estimate and its proof


class SoundTracker(IterativeTracker):
    """The true norm is never more than 0.05% above the larger of the bound and the norm that this reports.

    ``t^2 I - W W^T`` has a Cholesky factor if and only if every singular value is below ``t``. Testing an estimate so
    costs a fraction of the eigendecomposition that is needed if it fails. A convolution that is too large for its
    explicit matrix gets its Fourier bound, which is higher than the true norm.
    """

    @classmethod
    def follow(cls, trackers: Sequence[Self], weights: Sequence[Tensor], bounds: Tensor | None = None) -> Tensor:  # type: ignore[override]
        limits = [0.0] * len(weights) if bounds is None else bounds.tolist()
        norms = list(map(cls._proved, trackers, weights, limits))
        return cls.estimates(trackers, weights)[0].v.new_tensor(norms)

    @classmethod
    def converge(cls, trackers: Sequence[Self], weights: Sequence[Tensor]) -> Tensor:
        norms = super().converge(trackers, weights)
        return norms if trackers[0].needs_size else cls.follow(trackers, weights)

    def _proved(self, weight: Tensor, bound: float) -> float:
        operator: VectorOperator = self._unsized.on_sizes(self.sizes)
        matrix = operator.explicit_matrix(widened(weight))
        if matrix is None or min(matrix.shape) <= _FEW_ROWS:
            return operator.norm(weight, 2).item()
        estimate, size = self.audit([self], [weight]).item(), largest_entry(matrix).item()
        wide = as_wide(matrix) / size
        gap = -wide @ wide.T
        limit = _SLACK * max(estimate, bound) / size
        gap.diagonal().add_(limit * limit)  # for a zero matrix this overflows to infinity, where `**` would raise
        return estimate if torch.linalg.cholesky_ex(gap).info == 0 else operator.norm(weight, 2).item()
