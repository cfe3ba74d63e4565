"""Maxima, sorting and softmax."""

import math
from functools import partial

import torch
from torch import Tensor

from lipreg.bounds.rules.call import Call, rule
from lipreg.bounds.steps import Activation, Groupwise, MaxPool, Rearrangement, Step


@rule(
    *(
        f"{kind}max_pool{n}d{suffix}"
        for kind in ("", "adaptive_")
        for n in (1, 2, 3)
        for suffix in ("", "_with_indices")
    )
)
def max_pool(call: Call) -> Step:
    x, function = call.step(), call.function()
    axes = int(call.operation.removesuffix("_with_indices")[-2])
    windows = {axis: _windows(call, axis, axes) for axis in range(-axes, 0)}
    has_indices = call.operation.startswith("adaptive") or call.operation.endswith("indices")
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
    """Changes no more than one entry of the sorted group does."""
    if "other" in call:
        return _extremum_of_two(call)
    x, shape, dims = call.step(), call.result.shape, call.get("dim", [])
    axes = [axis % (len(x.shape) or 1) for axis in ([dims] if isinstance(dims, int) else dims or range(len(x.shape)))]
    first = tuple(0 if axis in axes else slice(None) for axis in range(len(x.shape)))
    return Rearrangement([Groupwise(x, axes)], call.result, lambda dx: dx[first].reshape(shape))


def _extremum_of_two(call: Call) -> Step:
    """The minimum and the maximum of the same two tensors share one sort, so that MaxMin counts as a permutation."""
    varying = [name for name in ("self", "other") if call.varies(name)]
    operands = [call.operand(name) for name in varying]
    if len(operands) == 1:
        return Activation(operands[0], 0, 1)
    key = frozenset(operands)
    if key not in call.shared:
        both = torch.empty(2, *call.result.shape, device=call.result.device)
        call.shared[key] = Groupwise(Rearrangement(operands, both, lambda *pair: torch.stack(pair)), [0])
    position = int(call.operation.startswith("max"))
    return Rearrangement([call.shared[key]], call.result, lambda pair: pair[position])


@rule("softmax", "_softmax")
def softmax(call: Call) -> Step:
    """Its Jacobian diag(s) - s s^T is symmetric, with absolute row sums 2 s_i (1 - s_i)."""
    return Groupwise(call.step(), [call["dim"]], l1=0.5, l2=0.5, linf=0.5)


@rule("log_softmax", "_log_softmax")
def log_softmax(call: Call) -> Step:
    """Its Jacobian I - 1 s^T is largest where s is one-hot."""
    n = call.step().shape[call["dim"]]
    return Groupwise(call.step(), [call["dim"]], l1=n - 1, l2=math.sqrt(n), linf=2)
