"""Dense layers, convolutions and BatchNorm. Their norms come from `lipreg.norms`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from lipreg.bounds.rules.call import Call, NoBound, arguments_in, rule
from lipreg.bounds.steps import Layer, Mixture, Padding, Scale, Step
from lipreg.norms import Convolution, Dense, batch_norm_gain, zero_padding


@rule("linear")
def dense(call: Call) -> Step:
    return _dense(call, call.step(), call.finite("weight"))


@rule("addmm")
def dense_with_bias_first(call: Call) -> Step:
    return _dense(call, call.step("mat1"), call["alpha"] * call.finite("mat2").T)


@rule("matmul", "mm")
def matrix_product(call: Call) -> Step:
    right = "other" if "other" in call else "mat2"
    if call.varies(right) or call[right].ndim != 2:
        return product_with_constants(call)
    return _dense(call, call.step(), call.finite(right).T)


@rule("bmm", "mv", "dot", "einsum")
def product_with_constants(call: Call) -> Step:
    if sum(operand in call.varying for operand in arguments_in(call.node.args)) > 1:
        raise NoBound
    return Mixture(call.steps(), call.result, call.function(torch.abs))


def _dense(call: Call, x: Step, weight: Tensor) -> Step:
    if weight.ndim != 2:
        raise NoBound
    return Layer(x, call.result, Dense(), weight, linear, axis=-1)


@rule(*(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))
def convolution(call: Call) -> Step:
    x, weight, transposed = call.step(), call.finite("weight"), "transpose" in call.operation
    kernel, axes = tuple(weight.shape[2:]), weight.ndim - 2
    names = ("stride", "padding", "output_padding", "dilation", "groups")
    convolve = partial(getattr(torch, call.operation), **{name: call[name] for name in names if name in call})
    dilation = call.per_axis("dilation", axes)
    padding, mode = zero_padding(call["padding"], kernel, dilation), "zeros"

    # A layer's `padding_mode` reaches the graph as a padding, followed by a convolution without any.
    pad: Callable[[Tensor], Tensor] = torch.clone
    if isinstance(x, Padding) and len(x.widths) == axes and not transposed and not any(map(any, padding)):
        pad, padding, mode = x.function, x.widths, x.mode
        x = x.inputs[0]

    operator = Convolution(
        kernel_size=kernel,
        stride=call.per_axis("stride", axes),
        padding=padding,
        dilation=dilation,
        groups=call["groups"],
        padding_mode=mode,
        transposed=transposed,
        output_padding=call.per_axis("output_padding", axes) if transposed else (),
    ).at(x.shape)
    return Layer(x, call.result, operator, weight, lambda dx, w: convolve(pad(dx), w), axis=-axes - 1)


@rule("_native_batch_norm_legit_no_training", "instance_norm")
def batch_norm(call: Call) -> Step:
    """With running statistics, a gain for each channel."""
    if call.get("use_input_stats", False):
        raise NoBound
    x, variance = call.step(), call["running_var"]
    gain = batch_norm_gain(call.get("weight", torch.ones_like(variance)), variance, call["eps"])
    if not gain.isfinite().all():
        raise NoBound
    return Scale(x, gain.reshape(-1, *[1] * (len(x.shape) - 2)))
