"""The ways of bringing a weight inside a bound. All work in place."""

import torch
from torch import Tensor

from lipreg.norms import Estimate, Operator, at_least_single, inner_product, widened, without_autocast


def factors(norms: Tensor, bounds: Tensor | float, dtype: torch.dtype, settling: bool) -> Tensor:
    """``1 / max(1, norm / bound)``, Gouk's Eq. 14, for weights stored as ``dtype``.

    Settling overlooks an excess that is only rounding, so that settling twice changes nothing.
    """
    limits = bounds * (1 + 64 * torch.finfo(at_least_single(dtype)).eps) if settling else bounds
    if dtype.itemsize < 4:  # a small rescale would round away, so aim one rounding error inside the bound
        bounds = bounds * (1 - torch.finfo(dtype).eps)
    return torch.where(norms > limits, bounds / norms, 1)


def clip_lines_(operator: Operator, weight: Tensor, p: float, bound: float, settling: bool) -> Tensor:
    """Shrink each row, column or channel that exceeds the bound. Return the norm as it was."""
    norms = operator.line_norms(weight, p)
    operator.blocks(weight).mul_(factors(norms, bound, weight.dtype, settling))
    return norms.max()


def clip_singular_values_(matrix: Tensor, bound: float, settling: bool) -> Tensor:
    """Lower each singular value that exceeds the bound. Return the largest as it was."""
    wide = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    precise = widened(wide) if settling else wide.to(at_least_single(wide.dtype))
    with without_autocast(precise):
        gram = precise @ precise.T
        if not gram.trace().isfinite():
            return matrix.new_full((), torch.nan)
        squares, vectors = torch.linalg.eigh(gram)
        values = squares.clamp_min(0).sqrt()
        excess = 1 - factors(values, bound, matrix.dtype, settling)
        first = len(excess) - int(excess.count_nonzero())  # the values ascend
        vectors = vectors[:, first:]
        wide.copy_(precise.addmm(vectors * excess[first:], vectors.T @ precise, alpha=-1))
    return values[-1].to(matrix.device, at_least_single(matrix.dtype))


def cut_leading_direction_(estimate: Estimate, weight: Tensor, excess: Tensor) -> None:
    """Lower ``u^T A v`` by ``excess``, if that is positive, with the smallest change to the weight.

    This is how a convolution is clipped: an operator with exactly clipped singular values has no kernel of its size.
    """
    direction = torch.zeros_like(weight, dtype=estimate.v.dtype)
    with without_autocast(weight):
        estimate.operator.add_outer_(direction, estimate.u, estimate.v)
        length = torch.where(excess > 0, excess / inner_product(direction, direction), 0)
    weight.addcmul_(direction, length, value=-1)
