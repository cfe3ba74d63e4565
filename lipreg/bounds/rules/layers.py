"""Dense layers, convolutions and BatchNorm. Their norms come from `lipreg.norms`."""

from functools import partial

import torch
from torch.nn.functional import linear

from lipreg.bounds.rules.operation import NoBound, Operation, arguments_in, rule
from lipreg.bounds.steps import LinearMap, Padding, Scale, Step
from lipreg.norms import Convolution, Dense, batch_norm_gain, zero_padding


@rule("linear")
def dense(op: Operation) -> Step:
    return _dense(op, op.step(), "weight")


@rule("addmm")
def dense_with_bias_first(op: Operation) -> Step:
    product = _dense(op, op.step("mat1"), "mat2", transposed=True)
    return product if op["alpha"] == 1 else Scale(product, op["alpha"])


@rule("matmul", "mm")
def matrix_product(op: Operation) -> Step:
    right = "other" if "other" in op else "mat2"
    if op.varies(right) or op.argument(right).meta["val"].ndim != 2:
        return product_with_constants(op)
    return _dense(op, op.step(), right, transposed=True)


@rule("bmm", "mv", "dot", "einsum")
def product_with_constants(op: Operation) -> Step:
    if sum(operand in op.varying for operand in arguments_in(op.node.args)) > 1:
        raise NoBound
    return op.linear(constant=lambda node: op.constant(node).abs())


def _dense(op: Operation, x: Step, weight: str, transposed: bool = False) -> Step:
    if op.argument(weight).meta["val"].ndim != 2:
        raise NoBound
    return LinearMap(x, op.result, Dense(), op.weight(weight, transposed), linear, axis=-1)


@rule(*(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))
def convolution(op: Operation) -> Step:
    x, weight, transposed = op.step(), op.weight("weight"), "transpose" in op.name
    kernel, axes = tuple(weight.shape[2:]), weight.ndim - 2
    names = ("stride", "padding", "output_padding", "dilation", "groups")
    convolve = partial(getattr(torch, op.name), **{name: op[name] for name in names if name in op})
    dilation = op.per_axis("dilation", axes)
    padding, mode = zero_padding(op["padding"], kernel, dilation), "zeros"

    # A layer's `padding_mode` reaches the graph as a padding, followed by a convolution without any.
    pad = None
    if isinstance(x, Padding) and len(x.widths) == axes and not transposed and not any(map(any, padding)):
        pad, padding, mode, x = x, x.widths, x.mode, x.inputs[0]

    operator = Convolution(
        kernel_size=kernel,
        stride=op.per_axis("stride", axes),
        padding=padding,
        dilation=dilation,
        groups=op["groups"],
        padding_mode=mode,
        transposed=transposed,
        output_padding=op.per_axis("output_padding", axes) if transposed else (0,) * axes,
    ).at(x.shape)
    return LinearMap(x, op.result, operator, weight, convolve, axis=-axes - 1, padding=pad)


@rule("_native_batch_norm_legit_no_training", "instance_norm")
def batch_norm(op: Operation) -> Step:
    """With running statistics, a gain for each channel."""
    if op.get("use_input_stats", False):
        raise NoBound
    x, variance = op.step(), op["running_var"]
    gamma = op.weight("weight") if "weight" in op else torch.ones_like(variance)
    gain = batch_norm_gain(gamma, variance, op["eps"])
    if not gain.isfinite().all():
        raise NoBound
    return Scale(x, gain.reshape(-1, *[1] * (len(x.shape) - 2)))
