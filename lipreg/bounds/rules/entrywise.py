"""Activations, and arithmetic."""

from collections.abc import Callable

import torch

from lipreg.bounds.rules.call import Call, NoBound, rule
from lipreg.bounds.steps import Activation, Mixture, Scale, Step

# The least and the greatest slope, rounded outwards.
SLOPES = {
    "abs": (-1, 1),
    "asinh": (0, 1),
    "atan": (0, 1),
    "clamp": (0, 1),
    "clamp_max": (0, 1),
    "clamp_min": (0, 1),
    "clip": (0, 1),
    "cos": (-1, 1),
    "erf": (0, 1.12838),
    "gelu": (-0.129, 1.129),  # also its tanh approximation
    "hardsigmoid": (0, 1 / 6),
    "hardswish": (-0.5, 1.5),
    "hardtanh": (0, 1),
    "log_sigmoid": (0, 1),
    "mish": (-0.1126, 1.0885),
    "relu": (0, 1),
    "relu6": (0, 1),
    "selu": (0, 1.7581),
    "sigmoid": (0, 0.25),
    "silu": (-0.09984, 1.09984),
    "sin": (-1, 1),
    "tanh": (0, 1),
}


def _with_slopes(*slopes: float) -> Callable[[Call], Step]:
    return lambda call: Activation(call.operand(), *slopes)


for _name, _slopes in SLOPES.items():
    rule(_name)(_with_slopes(*_slopes))


@rule("leaky_relu")
def leaky_relu(call: Call) -> Step:
    return Activation(call.step(), call["negative_slope"], 1)


@rule("prelu")
def prelu(call: Call) -> Step:
    return Activation(call.step(), *call["weight"].flatten().tolist(), 1)


@rule("rrelu")
def rrelu(call: Call) -> Step:
    if call["training"]:
        raise NoBound
    return Activation(call.step(), (call["lower"] + call["upper"]) / 2, 1)


@rule("elu")
def elu(call: Call) -> Step:
    if call["input_scale"] < 0:
        raise NoBound
    return Activation(call.step(), 0, call["scale"], call["scale"] * call["alpha"] * call["input_scale"])


@rule("celu")
def celu(call: Call) -> Step:
    if call["alpha"] < 0:
        raise NoBound
    return Activation(call.step(), 0, 1)


@rule("softplus")
def softplus(call: Call) -> Step:
    if call["threshold"] < 20:  # torch jumps to the identity there; from the default on, by less than float32 resolves
        raise NoBound
    return Activation(call.step(), 0, 1)


@rule("threshold")
def threshold(call: Call) -> Step:
    if call["threshold"] != call["value"]:  # a jump
        raise NoBound
    return Activation(call.step(), 0, 1)


@rule("alias", "clone", "detach", "_to_copy")
def identity(call: Call) -> Step:
    return call.step()


@rule("neg")
def negate(call: Call) -> Step:
    return Scale(call.step(), -1)


@rule("mul", "multiply")
def multiply(call: Call) -> Step:
    varying, constant = ("self", "other") if call.varies("self") else ("other", "self")
    return Scale(call.operand(varying), call.finite(constant))


@rule("div", "divide", "true_divide")
def divide(call: Call) -> Step:
    divisor = torch.as_tensor(call.finite("other"), dtype=torch.float64)
    if call.get("rounding_mode", None) or not divisor.all():
        raise NoBound
    return Scale(call.operand(), 1 / divisor)


@rule("add")
def add(call: Call) -> Step:
    return _weighted_sum(call, self=1, other=call["alpha"])


@rule("sub", "subtract")
def subtract(call: Call) -> Step:
    return _weighted_sum(call, self=1, other=-call["alpha"])


@rule("rsub")
def subtract_from(call: Call) -> Step:
    return _weighted_sum(call, self=-call["alpha"], other=1)


def _weighted_sum(call: Call, **factors: float) -> Step:
    terms = [(call.operand(name), factor) for name, factor in factors.items() if call.varies(name)]
    if len(terms) == 1:
        return Scale(*terms[0])  # a new step even for a factor of 1: a shifted tensor sorts in another order
    (x, a), (y, b) = terms
    return Mixture([x, y], x, lambda dx, dy: abs(a) * dx + abs(b) * dy)
