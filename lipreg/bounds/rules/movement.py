"""Operations that move entries, or average them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lipreg.bounds.rules.operation import NoBound, Operation, rule
from lipreg.bounds.steps import Mixture, Padding, Rearrangement, Step
from lipreg.norms import padding_by_axis


@rule(
    *("view", "_unsafe_view", "squeeze", "unsqueeze", "permute", "transpose", "t", "flip", "roll", "rot90"),
    *("slice", "select", "split", "split_with_sizes", "unbind", "diagonal", "tril", "triu", "unfold", "im2col"),
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "expand", "repeat", "repeat_interleave", "tile"),
    *("index", "index_select", "gather", "where", "masked_fill", "index_put", "copy", "fill"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "constant_pad_nd"),
    *("fliplr", "flipud", "dstack", "column_stack", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)),
)
def rearrange(op: Operation) -> Step:
    if op.node.target is torch.ops.aten.view.dtype:  # reads the same bits as another type
        raise NoBound
    steps = op.steps()
    if op.name == "view" and steps[0].shape == op.result.shape:
        return steps[0]
    return Rearrangement(steps, op.result, op.function())


@rule("pad")
def pad(op: Operation) -> Step:
    widths = op["pad"]
    if op["mode"] == "constant" or min(widths) < 0:
        return rearrange(op)
    return Padding(op.step(), op.result, op.function(), padding_by_axis(widths), op["mode"])


@rule("getitem")
def item(op: Operation) -> Step:
    """One of an operation's results. Unless that is a split, only the first holds values; the others are indices."""
    if op.step().operation in ("split", "split_with_sizes", "unbind"):
        return rearrange(op)
    if op.node.args[1] != 0:
        raise NoBound
    return op.step()


@rule(
    *("sum", "mean", "cumsum", "col2im"),
    *(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_", "_adaptive_") for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "_upsample_bilinear2d_aa", "upsample_trilinear3d"),
)
def average(op: Operation) -> Step:
    return Mixture(op.steps(), op.result, op.function())


@rule("upsample_bicubic2d")
def bicubic(op: Operation) -> Step:
    """Some of its coefficients are negative, so each axis's matrix is read off, by resizing an identity matrix."""
    if op.node.target is not torch.ops.aten.upsample_bicubic2d.vec:  # `interpolate` uses no other
        raise NoBound
    x, factors = op.step(), op["scale_factors"]

    def matrix(axis: int) -> Tensor:
        target: Any = {"scale_factor": (factors[axis], 1)} if factors else {"size": (op.result.shape[axis], 1)}
        identity = torch.eye(x.shape[axis], dtype=torch.float64, device=x.device)[None, :, :, None]
        return interpolate(identity, **target, mode="bicubic", align_corners=op["align_corners"])[0, :, :, 0].abs()

    rows, columns = matrix(-2), matrix(-1)
    return Mixture([x], op.result, lambda dx: rows.T @ dx @ columns)
