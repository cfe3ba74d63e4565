"""An upper bound on a convolution's l2 norm, from its frequency response.

A convolution's matrix is part of a circular convolution's, which the Fourier transform turns into one small matrix for
each frequency and group. A stride is first removed by treating the pixels between two steps as extra channels.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .axis import Axis, Circle
from .spectrum import largest_eigenvalue

_OVERSAMPLING = {1: 64, 2: 16, 3: 8}  # grid points per tap, by number of axes: at most 0.03%, 1% and 6% too high
_BATCH = 2**18  # matrix elements formed at a time


def fourier_bound(blocks: Tensor, axes: Sequence[Axis]) -> float:
    """Bound the l2 norm of the convolution whose float64 weight is ``blocks``: (groups, rows, columns, *taps)."""
    unit = blocks.abs().max().item() or 1.0  # the squares of very large or small weights are beyond even float64
    choices = itertools.product(*(axis.circular_embeddings() for axis in axes))
    return unit * min(_circular_bound(blocks / unit, axes, circles) for circles in choices)


def _circular_bound(blocks: Tensor, axes: Sequence[Axis], circles: Sequence[Circle]) -> float:
    grid, factor = [], 1.0
    for index, (axis, (stride, points, copies)) in enumerate(zip(axes, circles, strict=True)):
        # After folding, the taps lie `spacing` outputs apart. Their response at frequency f is that of adjacent taps at
        # `spacing * f`, so the dilation only changes which frequencies are sampled.
        common = math.gcd(axis.dilation, stride)
        spacing = axis.dilation // common
        blocks = _fold_stride(blocks, 3 + index, phases=min(axis.taps, stride // common))
        degree = blocks.shape[3 + index] - 1
        enough = max(1, _OVERSAMPLING[len(axes)] * degree)
        if points is not None and points <= enough:
            grid.append(torch.arange(points, dtype=torch.float64) * spacing / points)
        else:  # Between the points of a grid, a trigonometric polynomial can rise by at most this factor.
            grid.append(torch.arange(enough, dtype=torch.float64) / enough)
            factor /= math.cos(math.pi * degree / (2 * enough))
        factor *= math.sqrt(copies)
    grid[0] = grid[0][: len(grid[0]) // 2 + 1]  # a real kernel's response at -f is the conjugate of that at f
    frequencies = torch.cartesian_prod(*grid).view(-1, len(axes)).to(blocks.device)
    return factor * math.sqrt(largest_eigenvalue(_gram_matrices(blocks, frequencies)))


def _fold_stride(blocks: Tensor, dim: int, phases: int) -> Tensor:
    """Move taps that read different phases of the stride into different columns."""
    taps = torch.nn.functional.pad(blocks.movedim(dim, -1), (0, -blocks.shape[dim] % phases))
    return taps.unflatten(-1, (-1, phases)).movedim(-1, 2).flatten(2, 3).movedim(-1, dim)


def _gram_matrices(blocks: Tensor, frequencies: Tensor) -> Iterator[Tensor]:
    """Yield ``K(f) K(f)^H`` for each frequency and group.

    They are the Fourier transform of the kernel's autocorrelation, so no frequency needs a matrix product. The order
    is scattered, because `largest_eigenvalue` is slowest on a rising sequence, which neighbouring frequencies form.
    """
    if blocks.shape[1] > blocks.shape[2]:
        blocks = blocks.transpose(1, 2)
    side = blocks.shape[1]
    lags, correlation = _autocorrelation(blocks)
    scattered = (torch.arange(len(frequencies), device=blocks.device) * (math.sqrt(5) - 1) / 2).frac().argsort()
    for batch in frequencies[scattered].split(max(1, _BATCH // max(correlation.shape))):
        angles = 2 * math.pi * batch @ lags.T
        yield torch.complex(angles.cos() @ correlation, angles.sin() @ correlation).view(-1, side, side)


def _autocorrelation(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return every lag ``d`` and, flattened, ``sum_t K[t + d] K[t]^T``."""
    shape = blocks.shape[3:]
    taps = blocks.flatten(3).movedim(3, 0).contiguous()
    positions = torch.cartesian_prod(*map(torch.arange, shape)).view(-1, len(shape))
    lags = torch.cartesian_prod(*(torch.arange(1 - n, n) for n in shape)).view(-1, len(shape))
    strides = torch.tensor(torch.empty([2 * n - 1 for n in shape], device="meta").stride())
    offsets = (positions @ strides).to(blocks.device)

    # Lags that follow zero in the flat order are computed; the others are their transposes.
    zero = len(lags) // 2
    half = taps.new_zeros(zero + 1, *taps.shape[1:3], taps.shape[2])
    for index, tap in enumerate(taps):
        half.index_add_(0, offsets[index:] - offsets[index], taps[index:] @ tap.mT)
    return lags.to(blocks), torch.cat([half[1:].flip(0).mT, half]).flatten(1)
