"""Lowering the singular values of wide matrices to a bound, in place: exactly, or within a few leading directions.

Each way computes ``W <- W - S W`` with ``S = I - min(1, bound / sqrt(W W^T))``, on all rows or on a subspace of them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, matrix_norm, solve_triangular

from lipreg.internals.torch import foreach_mul_

from .kernels import largest_entry, times
from .precision import widened


def clip_exactly_(matrix: Tensor, bound: float) -> float:
    """Clip by an eigendecomposition, which waits for the device. Return the largest absolute entry before it."""
    peak = largest_entry(matrix).item()
    if not peak < math.inf:
        return peak
    unit = matrix / peak
    if bound < 0.05 * peak:  # float32 cannot tell the bound from zero beside singular values that are so much larger
        unit = widened(unit)
    squares, vectors = torch.linalg.eigh(unit @ unit.T)
    squares += squares[-1] * 4 * torch.finfo(squares.dtype).eps  # round up by the error of `eigh`
    limit = bound / peak  # huge for a zero matrix: its square must overflow to infinity, where `**` would raise
    first = int((squares <= limit * limit).sum())  # the values ascend
    kept, vectors = bound / squares[first:].sqrt(), vectors[:, first:]
    if first == 0:  # all are clipped: rebuild the matrix, as subtracting from much larger entries would lose precision
        matrix.copy_(((vectors * kept) @ (vectors.T @ unit)).to(matrix.dtype))
    elif first < len(squares):
        matrix.copy_(unit.mul(peak).addmm_(vectors * (peak - kept), vectors.T @ unit, alpha=-1).to(matrix.dtype))
    return peak


def clip_within_(matrices: Sequence[Tensor], blocks: Sequence[Tensor | None], bounds: Tensor) -> Tensor:
    """Clip each matrix within the span of its block and of that block's product with ``W W^T``.

    Args:
        blocks: For each matrix, orthonormal rows, which move on towards the directions that exceeded the bound. With
            None the whole matrix is clipped, which suits one of few rows.

    Returns:
        For each matrix, the Frobenius norm of ``S``: how much was taken away.
    """
    bases, parts = zip(*map(_subspace, matrices, blocks), strict=True)
    shrink, preference, levels = _shrinkers(parts, bounds)
    if count := max(0 if block is None else len(block) for block in blocks):
        turns = torch.linalg.qr(preference[:, :, :count]).Q.mT
    for index, (matrix, block, basis, part) in enumerate(zip(matrices, blocks, bases, parts, strict=True)):
        each = shrink[index, : len(part), : len(part)]
        if block is None:
            matrix.sub_(each @ matrix)  # under TF32, a product with I - S would round the whole weight
            continue
        if matrix.stride(0) == 1:
            matrix.T.addmm_(part.T, each @ basis, alpha=-1)
        else:
            matrix.addmm_((each @ basis).T, part, alpha=-1)
        torch.mm(turns[index, : len(block), : len(part)], basis, out=block)
    foreach_mul_(list(matrices), (bounds / levels).nan_to_num_(1).unbind())
    return matrix_norm(shrink)


def _subspace(matrix: Tensor, block: Tensor | None) -> tuple[Tensor | None, Tensor]:
    """An orthonormal basis that has the block's rows and as many more, and its product with the matrix."""
    if block is None:
        return None, matrix
    known = times(block, matrix)
    further = times(known / largest_entry(known), matrix.T)
    new = torch.linalg.qr(torch.cat([block, further / largest_entry(further)]).T).Q.T[len(block) :]
    return torch.cat([block, new]), torch.cat([known, times(new, matrix)])


def _shrinkers(parts: Sequence[Tensor], bounds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find each ``S`` with matrix products and a Cholesky factor alone, so that the host never waits.

    Returns:
        ``S``, which is exactly zero for a feasible part; a matrix whose large eigenvalues mark the leading directions;
        and the level that ``S`` clips to, which is above the bound only if the part is so much larger that rounding
        would hide the bound.
    """
    eps = torch.finfo(bounds.dtype).eps
    resolution, widest_ratio = eps**0.4, eps**-0.35  # in float32, 0.2% and 265 times the bound
    scales = torch.stack([largest_entry(part) for part in parts]).flatten()
    grams = scales.new_zeros(len(parts), *[max(map(len, parts))] * 2)  # smaller parts are padded with zeros
    for gram, part, scale in zip(grams, parts, scales, strict=True):
        gram[: len(part), : len(part)] = (unit := part / scale) @ unit.T
    sizes = grams.diagonal(dim1=1, dim2=2).sum(1).sqrt() * scales
    levels = bounds.maximum(sizes / widest_ratio)
    grams *= (scales / levels).square()[:, None, None]
    identity = torch.eye(grams.shape[1], dtype=grams.dtype, device=grams.device)
    feasible = cholesky_ex((1 + resolution) * identity - grams).info == 0

    # The Cayley transform c = (x - 1) / (x + 1) takes each squared singular value x into (-1, 1), and the bound to 0.
    inverse_root = solve_triangular(cholesky_ex(grams + identity).L, identity.expand_as(grams), upper=False)
    cayley = torch.baddbmm(identity, inverse_root.mT, inverse_root, alpha=-2)
    above = (_sign(cayley, resolution / 2) + identity) / 2  # projects on the directions that exceed the bound
    excess = above.bmm(cayley)
    # min(1, 1 / sqrt(x)) = (1 - c) / sqrt(1 - c^2), with c taken as 0 where it is negative.
    keep = _over_root(identity - excess, torch.baddbmm(identity, excess, excess, alpha=-1), widest_ratio / 8)
    shrink = (identity - keep).masked_fill_(feasible[:, None, None], 0)
    preference = ((cayley + identity).matrix_power(4) / 2 + above).matrix_power(4)
    return shrink, preference, levels


def _sign(matrices: Tensor, least: float) -> Tensor:
    """The sign of symmetric matrices, for eigenvalues whose size is from ``least`` to 1, by Newton-Schulz steps.

    Each step is the odd cubic that brings that range closest to 1. The range is widened by 1% against rounding.
    """
    low, high = least, 1.01
    while high - low > least:
        slope = math.sqrt(3 / (low * low + low * high + high * high))
        matrices = torch.baddbmm(matrices, matrices.bmm(matrices), matrices, beta=1.5 * slope, alpha=-0.5 * slope**3)
        low = 1.5 * slope * low - 0.5 * (slope * low) ** 3
        high = 1 + 0.01 * (1 - low)
    return matrices


def _over_root(numerators: Tensor, squares: Tensor, condition: float) -> Tensor:
    """``numerators / sqrt(squares)``, for commuting matrices. Roots below ``1 / condition`` give too small a result."""
    identity = torch.eye(squares.shape[1], dtype=squares.dtype, device=squares.device)
    for _ in range(math.ceil(math.log(condition, 1.5)) + 1):
        step = torch.add(1.5 * identity, squares, alpha=-0.5)
        numerators, squares = step.bmm(numerators), step.bmm(squares).bmm(step)
    return numerators
