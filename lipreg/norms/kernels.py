"""The passes over a weight that run at every step, arranged for the memory bandwidth that limits them."""

import math
import threading
from functools import cache, reduce

import torch
from torch import Tensor

from .precision import at_least_single

_SMALL = 2**15  # elements below which the number of calls matters more than the memory that they touch
_CHUNK = 2**20  # elements whose absolute values are still in the CPU's cache when they are summed
_BANDS = 8
_BANDED = 2**19  # elements from which a product with a few vectors gains from every core


def absolute_sums(blocks: Tensor, rows: bool, tap_axes: int = 0) -> Tensor:
    """Sum ``|blocks|``, shaped ``(..., rows, columns, *taps)``, within each row or each column. Axes are kept."""
    taps = tuple(range(-tap_axes, 0))
    row, column = -tap_axes - 2, -tap_axes - 1
    dtype = at_least_single(blocks.dtype)
    if not blocks.is_cpu:
        return torch.linalg.vector_norm(blocks, 1, (column if rows else row, *taps), keepdim=True, dtype=dtype)

    # On CPU that fused kernel is not vectorized, and takes three times as long as `abs` and `sum` in chunks.
    axes = (column, *taps) if rows else (row,)
    if blocks.numel() <= _CHUNK:
        sums = _absolute(blocks).sum(axes, keepdim=True, dtype=dtype)
    else:
        # A chunk takes rows from every band, so that each core reads the part of the weight that is in its cache.
        bands = blocks.unflatten(row, (math.gcd(blocks.shape[row], _BANDS), -1))
        chunks = bands.split(max(1, _CHUNK * bands.shape[row] // bands.numel()), row)
        parts = (_absolute(chunk).sum(axes, keepdim=True, dtype=dtype) for chunk in chunks)
        sums = torch.cat(list(parts), row).flatten(row - 1, row) if rows else reduce(Tensor.add_, parts).sum(row - 1)
    return sums.sum(taps, keepdim=True) if taps and not rows else sums


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix``, for one vector or a few.

    On some CPUs MKL runs such a thin product on one core, but a batched product on all. So a large matrix is cut into
    contiguous bands, which are multiplied as a batch.
    """
    if matrix.numel() < _BANDED or not matrix.is_cpu:
        return matrix.t().mv(rows) if rows.ndim == 1 else rows.mm(matrix)
    by_columns = matrix.stride(0) == 1
    stored, flat = matrix.T if by_columns else matrix, rows.reshape(-1, len(matrix))
    bands = stored.unflatten(0, (math.gcd(len(stored), _BANDS), -1))
    if by_columns:
        product = flat.expand(len(bands), -1, -1).bmm(bands.mT).transpose(0, 1)
    else:
        product = flat.unflatten(1, bands.shape[:2]).transpose(0, 1).bmm(bands).sum(0)
    return product.reshape(*rows.shape[:-1], -1)


def inner_product(a: Tensor, b: Tensor) -> Tensor:
    """The sum of ``a * b``, with no temporary, in whatever order ``b`` lies in memory."""
    if not b.is_contiguous():
        order = sorted(range(b.ndim), key=b.stride, reverse=True)
        a, b = a.permute(order), b.permute(order)
    return a.flatten().dot(b.flatten())


def largest_entry(tensor: Tensor, axes: tuple[int, ...] | None = None) -> Tensor:
    """The largest absolute value, and never zero. Dividing by it first keeps squares from overflowing or vanishing."""
    largest = tensor.abs().amax(axes or tuple(range(tensor.ndim)), keepdim=axes is not None)
    return largest.clamp_min_(torch.finfo(tensor.dtype).tiny)


def sampled(weight: Tensor) -> Tensor:
    """A view of 32 entries from all over the weight."""
    return weight.as_strided((32,), ((weight.numel() - 1) // 31,))


def fingerprint(weight: Tensor) -> int:
    """A checksum of the weight's bits, from their sums along rows and along columns.

    Integer sums do not depend on their order, so every rank and device finds the same one. Unlike a tensor's version
    counter, it also notices an edit through ``.data``.
    """
    bits = weight.unsqueeze(-1).flatten(1).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.itemsize])
    sums = torch.cat([bits.sum(0), bits.sum(1)])
    places = torch.arange(1, len(sums) + 1, device=weight.device) * 2654435761
    return int((sums * (places * places | 1)).sum())


def _absolute(chunk: Tensor) -> Tensor:
    """``|chunk|`` in a buffer that the next call reuses. A new temporary would often cause page faults at each step."""
    size = chunk.numel()
    if size <= _SMALL or size > _CHUNK or chunk.requires_grad or chunk.stride(-1) != 1:
        return chunk.abs()
    return torch.abs(chunk, out=_scratch(chunk.dtype, threading.get_ident())[:size].view_as(chunk))


@cache
def _scratch(dtype: torch.dtype, thread: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(_CHUNK, dtype=dtype, device="cpu")
