"""Keeping a wide matrix orthogonal up to a scale, in place: the tangent projection and the polar retraction."""

import math

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from .kernels import largest_entry
from .precision import widened, without_autocast

_MOST_STEPS = 10


def remove_stretch_(gradient: Tensor, matrix: Tensor, scale: float) -> None:
    """``G <- G - sym(G W^T) W / scale^2``, which leaves the part that keeps the singular values as they are."""
    with without_autocast(matrix):
        unit = matrix.to(gradient.dtype) if scale == 1 else matrix.to(gradient.dtype) / scale
        product = gradient @ unit.T
        gradient.addmm_(product + product.T, unit, alpha=-0.5)


def orthogonalize_(matrix: Tensor, scale: float, tolerance: float) -> float:
    """Move to the nearest matrix whose singular values are ``scale``, until their squares are within the tolerance.

    A Newton-Schulz step, ``W <- W - (W W^T - I) W / 2``, turns an error ``e`` in a square into ``(3 - e) e^2 / 4``. It
    diverges above ``e = 2``, and a matrix that does not converge soon gets its polar factor from an SVD instead.

    Returns:
        0, or if the SVD was needed, the largest absolute entry before it. It is finite unless the matrix is not.
    """
    tolerance = max(tolerance, min(1e-3, 8 * len(matrix) * torch.finfo(matrix.dtype).eps))  # no finer than rounding
    with without_autocast(matrix):
        for _ in range(_MOST_STEPS):
            unit = matrix if scale == 1 else matrix / scale
            excess = unit @ unit.T
            excess.diagonal().sub_(1)
            error = matrix_norm(excess).item()  # the Frobenius norm bounds the error of every square
            if error <= tolerance:
                return 0
            if not error < 1.5 and not math.sqrt(matrix_norm(excess @ excess).item()) < 1.5:
                break
            matrix.sub_(excess @ matrix, alpha=0.5)
            if (3 + error) * error * error / 4 <= tolerance:
                return 0
        if (size := largest_entry(matrix).item()) < math.inf:
            left, _, right = torch.linalg.svd(widened(matrix) / size, full_matrices=False)
            matrix.copy_((scale * left @ right).to(matrix.dtype))
    return size
