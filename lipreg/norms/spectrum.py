"""Largest singular values and eigenvalues in float64, rounded up."""

from collections.abc import Iterable

import torch
from torch import Tensor

_ROUNDING = 1e-13  # relative allowance for the error of a float64 eigenvalue
_SCREENING = 1e-10  # relative slack, so that a matrix that ties with the largest so far needs no decomposition


def as_wide(matrix: Tensor) -> Tensor:
    """The matrix or its transpose, whichever has fewer rows and so the smaller Gram matrix."""
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T


def spectral_norm(matrix: Tensor) -> Tensor:
    """The largest singular value, from the smaller Gram matrix: several times faster than an SVD."""
    unit = matrix.abs().max().item() or 1.0  # the squares of very large or small weights are beyond even float64
    wide = as_wide(matrix) / unit
    return torch.linalg.eigvalsh(wide @ wide.mH)[-1].sqrt() * unit * (1 + _ROUNDING)


def largest_eigenvalue(batches: Iterable[Tensor]) -> float:
    """An upper bound, tight to 1e-9, on the eigenvalues of many positive semi-definite matrices.

    ``t I - G`` has a Cholesky factor if and only if every eigenvalue of ``G`` is below ``t``. That test is far cheaper
    than a decomposition, so a matrix is decomposed only if it exceeds all before it: about ``log(n)`` of ``n`` in
    random order.
    """
    record = 0.0
    for grams in batches:
        while len(grams):
            gaps = -grams
            gaps.diagonal(dim1=-2, dim2=-1).add_(record * (1 + _SCREENING) + torch.finfo(torch.float64).tiny)
            grams = grams[torch.linalg.cholesky_ex(gaps).info > 0]
            if len(grams):
                record = max(record, torch.linalg.eigvalsh(grams[0])[-1].item())
                grams = grams[1:]
    return record * (1 + 2 * _SCREENING)
