"""Operations that move entries, or average them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lipreg.bounds.rules.call import Call, NoBound, rule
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
def rearrange(call: Call) -> Step:
    if call.node.target is torch.ops.aten.view.dtype:  # reads the same bits as another type
        raise NoBound
    steps = call.steps()
    if call.operation == "view" and steps[0].shape == call.result.shape:
        return steps[0]
    return Rearrangement(steps, call.result, call.function())


@rule("pad")
def pad(call: Call) -> Step:
    widths = call["pad"]
    if call["mode"] == "constant" or min(widths) < 0:
        return rearrange(call)
    return Padding(call.step(), call.result, call.function(), padding_by_axis(widths), call["mode"])


@rule("getitem")
def item(call: Call) -> Step:
    """One of an operation's results. Unless that is a split, only the first holds values; the others are indices."""
    if call.step().operation in ("split", "split_with_sizes", "unbind"):
        return rearrange(call)
    if call.node.args[1] != 0:
        raise NoBound
    return call.step()


@rule(
    *("sum", "mean", "cumsum", "col2im"),
    *(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_", "_adaptive_") for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "_upsample_bilinear2d_aa", "upsample_trilinear3d"),
)
def average(call: Call) -> Step:
    return Mixture(call.steps(), call.result, call.function())


@rule("upsample_bicubic2d")
def bicubic(call: Call) -> Step:
    """Some of its coefficients are negative, so each axis's matrix is read off, by resizing an identity matrix."""
    if "scale_factors" not in call:  # an overload that `interpolate` does not use
        raise NoBound
    x, factors = call.step(), call["scale_factors"]

    def matrix(axis: int) -> Tensor:
        target: Any = {"scale_factor": (factors[axis], 1)} if factors else {"size": (call.result.shape[axis], 1)}
        identity = torch.eye(x.shape[axis], dtype=torch.float64, device=x.device)[None, :, :, None]
        return interpolate(identity, **target, mode="bicubic", align_corners=call["align_corners"])[0, :, :, 0].abs()

    rows, columns = matrix(-2), matrix(-1)
    return Mixture([x], call.result, lambda dx: rows.T @ dx @ columns)
