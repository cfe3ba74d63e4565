"""Operations that move entries, or average them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lipreg.bounds.resampling import NEAREST, SEPARABLE, Blend
from lipreg.bounds.rules.operation import NoBound, Operation, rule
from lipreg.bounds.steps import AnyOf, Mixture, Padding, Rearrangement, Step
from lipreg.norms import padding_by_axis


@rule(
    *("view", "_unsafe_view", "squeeze", "unsqueeze", "permute", "transpose", "t", "flip", "roll", "rot90"),
    *("slice", "select", "diagonal", "tril", "triu", "unfold", "im2col"),
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "expand", "repeat", "repeat_interleave", "tile"),
    *("index", "index_select", "gather", "where", "masked_fill", "index_put", "copy", "fill"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "constant_pad_nd"),
    *("fliplr", "flipud", "dstack", "column_stack", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
)
def rearrange(op: Operation) -> Step:
    if op.node.target is torch.ops.aten.view.dtype:  # reads the same bits as another type
        raise NoBound
    steps = op.steps()
    if op.name == "view" and steps[0].shape == op.result.shape:
        return steps[0]
    return op.linear(Mixture if op.get("accumulate", False) else Rearrangement)


@rule(*NEAREST)
def nearest(op: Operation) -> Step:
    x = op.step()
    kernels = [Rearrangement([x], op.result, copy) for copy in op.trace.resamplings[op.node]]
    return kernels[0] if len(kernels) == 1 else AnyOf(kernels)


@rule("pad")
def pad(op: Operation) -> Step:
    widths = op["pad"]
    if op["mode"] == "constant" or min(widths) < 0:
        return rearrange(op)
    return Padding(op.step(), op.result, op.function(), padding_by_axis(widths), op["mode"])


class _Split(Step):
    """A placeholder for a list of parts. `item` cuts each part from the split's input, so no network has this step."""

    def __init__(self, x: Step, function: Callable[[Tensor], Sequence[Tensor]]) -> None:
        super().__init__([x], x)
        self.function = function


@rule("split", "split_with_sizes", "unbind")
def split(op: Operation) -> Step:
    return _Split(op.step(), op.function())


@rule("getitem")
def item(op: Operation) -> Step:
    """One of an operation's results. Unless that is a split, only the first holds values; the others are indices."""
    results: Step = op.step()
    index: Any = op.node.args[1]
    if isinstance(results, _Split):
        return Rearrangement(results.inputs, op.result, lambda x: results.function(x)[index])
    if index != 0:
        raise NoBound
    return results


@rule(
    *("sum", "mean", "cumsum", "col2im"),
    *(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_", "_adaptive_") for n in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
)
def average(op: Operation) -> Step:
    return op.linear()


@rule(*SEPARABLE)
def separable(op: Operation) -> Step:
    if not op.trace.resamplings[op.node]:
        raise NoBound
    (blend,) = op.trace.resamplings[op.node]
    return Mixture([op.step()], op.result, Blend(blend.rows.abs(), blend.columns.abs()))
