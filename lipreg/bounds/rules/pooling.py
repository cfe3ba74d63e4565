"""Maxima, sorting and softmax."""

import math
from functools import partial

import torch
from torch import Tensor

from lipreg.bounds.rules.call import Call, rule
from lipreg.bounds.steps import Activation, Groupwise, MaxPool, Rearrangement, Step


@rule(
    *("max_pool1d", "max_pool2d", "max_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d"),
    *("max_pool1d_with_indices", "max_pool2d_with_indices", "max_pool3d_with_indices"),
)
def max_pool(call: Call) -> Step:
    x, function = call.step(), call.function()
    axes = int(call.operation.removesuffix("_with_indices")[-2])
    windows = {axis: _windows(call, axis, axes) for axis in range(-axes, 0)}
    has_indices = not isinstance(call.node.meta["val"], Tensor)
    return MaxPool(x, call.result, (lambda dx: function(dx)[0]) if has_indices else function, windows)


def _windows(call: Call, axis: int, axes: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the pairs of an output and an input that it covers."""
    arange = partial(torch.arange, device=call.result.device)
    size, outputs = call.step().shape[axis], arange(call.result.shape[axis])[:, None]
    if "output_size" in call:
        start, stop = outputs * size // len(outputs), -(-(outputs + 1) * size // len(outputs))
        inputs = start + arange(int((stop - start).max()))
        inside = inputs < stop
    else:
        kernel, padding, dilation = (call.per_axis(name, axes)[axis] for name in ("kernel_size", "padding", "dilation"))
        stride = call.per_axis("stride", axes)[axis] if call["stride"] else kernel
        inputs = outputs * stride - padding + dilation * arange(kernel)
        inside = (inputs >= 0) & (inputs < size)
    return outputs.expand_as(inputs)[inside], inputs[inside]


@rule("sort")
def sort(call: Call) -> Step:
    return Groupwise(call.step(), [call["dim"]])


@rule("max", "min", "maximum", "minimum", "amax", "amin", "logsumexp")
def extremum(call: Call) -> Step:
    """One end of the sorted group. Both ends share the sort, so that a hand-written MaxMin counts as a permutation.

    A log-sum-exp changes by no more than the group's largest change, as a maximum does.
    """
    x: Step
    if "other" in call:
        operands = [call.operand(name) for name in ("self", "other") if call.varies(name)]
        if len(operands) == 1:
            return Activation(operands[0], 0, 1)
        both = call.result.expand(2, *call.result.shape)
        x, axes = Rearrangement(operands, both, lambda *pair: torch.stack(pair)), [0]
        key: object = frozenset(operands)
    else:
        x, dims = call.step(), call.get("dim", [])
        axes = [dims] if isinstance(dims, int) else list(dims or range(len(x.shape)))
        key = (x, *axes)
    ordered = Groupwise(x, axes) if call.operation == "logsumexp" else call.shared.setdefault(key, Groupwise(x, axes))
    end, shape = -1 if "max" in call.operation else 0, call.result.shape
    index = tuple(end if axis in axes or axis - len(x.shape) in axes else slice(None) for axis in range(len(x.shape)))
    return Rearrangement([ordered], call.result, lambda dx: dx[index].reshape(shape))


@rule("softmax", "_softmax")
def softmax(call: Call) -> Step:
    """Its Jacobian diag(s) - s s^T is symmetric, with absolute row sums 2 s_i (1 - s_i)."""
    return Groupwise(call.step(), [call["dim"]], l1=0.5, l2=0.5, linf=0.5)


@rule("log_softmax", "_log_softmax")
def log_softmax(call: Call) -> Step:
    """Its Jacobian I - 1 s^T is largest where s is one-hot."""
    n = call.step().shape[call["dim"]]
    return Groupwise(call.step(), [call["dim"]], l1=n - 1, l2=math.sqrt(n), linf=2)
