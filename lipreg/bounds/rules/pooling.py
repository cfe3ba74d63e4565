"""Maxima, sorting and softmax."""

import math
from collections.abc import Hashable
from functools import partial
from hashlib import sha256

import torch
from torch import Tensor

from lipreg.bounds.rules.operation import Operation, rule
from lipreg.bounds.steps import Activation, Groupwise, MaxPool, Rearrangement, Step


@rule(
    *("max_pool1d", "max_pool2d", "max_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d"),
    *("max_pool1d_with_indices", "max_pool2d_with_indices", "max_pool3d_with_indices"),
)
def max_pool(op: Operation) -> Step:
    x, function = op.step(), op.function()
    axes = int(op.name.removesuffix("_with_indices")[-2])
    windows = {axis: _windows(op, axis, axes) for axis in range(-axes, 0)}
    has_indices = not isinstance(op.node.meta["val"], Tensor)
    return MaxPool(x, op.result, (lambda dx: function(dx)[0]) if has_indices else function, windows)


def _windows(op: Operation, axis: int, axes: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the pairs of an output and an input that it covers."""
    arange = partial(torch.arange, device=op.result.device)
    size, outputs = op.step().shape[axis], arange(op.result.shape[axis])[:, None]
    if "output_size" in op:
        start, stop = outputs * size // len(outputs), -(-(outputs + 1) * size // len(outputs))
        inputs = start + arange(int((stop - start).max()))
        inside = inputs < stop
    else:
        kernel, padding, dilation = (op.per_axis(name, axes)[axis] for name in ("kernel_size", "padding", "dilation"))
        stride = op.per_axis("stride", axes)[axis] if op["stride"] else kernel
        inputs = outputs * stride - padding + dilation * arange(kernel)
        inside = (inputs >= 0) & (inputs < size)
    return outputs.expand_as(inputs)[inside], inputs[inside]


@rule("sort")
def sort(op: Operation) -> Step:
    return Groupwise(op.step(), [op["dim"]])


@rule("max", "min", "maximum", "minimum", "amax", "amin", "logsumexp")
def extremum(op: Operation) -> Step:
    """A maximum or minimum, as the last or first entry of the sorted group.

    The maximum and the minimum of the same entries share one sort. So a hand-written MaxMin, which concatenates the
    two, gets the bound 1 of a permutation. A log-sum-exp obeys the same bounds as a maximum, but shares no sort.
    """
    x: Step
    if "other" in op:
        operands = [op.operand(name) for name in ("self", "other") if op.varies(name)]
        if len(operands) == 1:
            return Activation(operands[0], 0, 1)
        both = op.result.expand(2, *op.result.shape)
        x, axes = Rearrangement(operands, both, lambda *pair: torch.stack(pair)), [0]
        key: object = frozenset(map(_entries, operands))
    else:
        x, dims = op.step(), op.get("dim", [])
        axes = [dims] if isinstance(dims, int) else list(dims or range(len(x.shape)))
        key = (_entries(x), *sorted(axis % max(1, len(x.shape)) for axis in axes))
    ordered = Groupwise(x, axes) if op.name == "logsumexp" else op.shared.setdefault(key, Groupwise(x, axes))
    end, shape = -1 if "max" in op.name else 0, op.result.shape
    index = tuple(end if axis in axes or axis - len(x.shape) in axes else slice(None) for axis in range(len(x.shape)))
    return Rearrangement([ordered], op.result, lambda dx: dx[index].reshape(shape))


def _entries(step: Step) -> Hashable:
    """A key that is equal for two steps that hold the same entries of one tensor, however they were cut out of it."""
    # Number the entries of the original tensor from 1, and pass the numbers through the rearrangements.
    run = [step]
    while isinstance(run[0], Rearrangement) and len(run[0].inputs) == 1:
        run.insert(0, run[0].inputs[0])
    numbers = run[0].full(1).flatten().cumsum(0).view(run[0].shape)
    for each in run[1:]:
        numbers = each.forward(numbers)
    if not numbers.all():  # some entries are constants
        return step
    return run[0], numbers.shape, sha256(numbers.cpu().numpy().tobytes()).digest()


@rule("softmax", "_softmax")
def softmax(op: Operation) -> Step:
    """Its Jacobian diag(s) - s s^T is symmetric, with absolute row sums 2 s_i (1 - s_i)."""
    return Groupwise(op.step(), [op["dim"]], l1=0.5, l2=0.5, linf=0.5)


@rule("log_softmax", "_log_softmax")
def log_softmax(op: Operation) -> Step:
    """Its Jacobian I - 1 s^T is largest where s is one-hot."""
    n = (op.step().shape or [1])[op["dim"]]
    return Groupwise(op.step(), [op["dim"]], l1=n - 1, l2=math.sqrt(n), linf=2)
