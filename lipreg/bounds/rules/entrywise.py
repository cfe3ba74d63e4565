"""Activations, and arithmetic."""

import torch

from lipreg.bounds.rules.operation import NoBound, Operation, rule
from lipreg.bounds.steps import Activation, Mixture, Scale, Step

IDENTITIES = {"alias", "clone", "detach", "_to_copy"}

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


@rule(*SLOPES)
def fixed_slopes(op: Operation) -> Step:
    return Activation(op.operand(), *SLOPES[op.name])


@rule("leaky_relu")
def leaky_relu(op: Operation) -> Step:
    return Activation(op.step(), op["negative_slope"], 1)


@rule("prelu")
def prelu(op: Operation) -> Step:
    return Activation(op.step(), *op["weight"].flatten().tolist(), 1)


@rule("rrelu")
def rrelu(op: Operation) -> Step:
    if op["training"]:
        raise NoBound
    return Activation(op.step(), (op["lower"] + op["upper"]) / 2, 1)


@rule("elu")
def elu(op: Operation) -> Step:
    if op["input_scale"] < 0:
        raise NoBound
    return Activation(op.step(), 0, op["scale"], op["scale"] * op["alpha"] * op["input_scale"])


@rule("celu")
def celu(op: Operation) -> Step:
    if op["alpha"] < 0:
        raise NoBound
    return Activation(op.step(), 0, 1)


@rule("softplus")
def softplus(op: Operation) -> Step:
    # torch switches to the identity at the threshold. From the default of 20 on, that jump is below float32's rounding.
    if op["threshold"] < 20:
        raise NoBound
    return Activation(op.step(), 0, 1)


@rule("threshold")
def threshold(op: Operation) -> Step:
    if op["threshold"] != op["value"]:  # the function jumps at the threshold
        raise NoBound
    return Activation(op.step(), 0, 1)


@rule(*IDENTITIES)
def identity(op: Operation) -> Step:
    return op.step()


@rule("neg")
def negate(op: Operation) -> Step:
    return Scale(op.step(), -1)


@rule("mul", "multiply")
def multiply(op: Operation) -> Step:
    varying, constant = ("self", "other") if op.varies("self") else ("other", "self")
    return Scale(op.operand(varying), op.finite(constant))


@rule("div", "divide", "true_divide")
def divide(op: Operation) -> Step:
    divisor = torch.as_tensor(op.finite("other"), dtype=torch.float64)
    if op.get("rounding_mode", None) or not divisor.all():
        raise NoBound
    return Scale(op.operand(), 1 / divisor)


@rule("add")
def add(op: Operation) -> Step:
    return _weighted_sum(op, self=1, other=op["alpha"])


@rule("sub", "subtract")
def subtract(op: Operation) -> Step:
    return _weighted_sum(op, self=1, other=-op["alpha"])


@rule("rsub")
def subtract_from(op: Operation) -> Step:
    return _weighted_sum(op, self=-op["alpha"], other=1)


def _weighted_sum(op: Operation, **factors: float) -> Step:
    terms = [(op.operand(name), factor) for name, factor in factors.items() if op.varies(name)]
    if len(terms) == 1:
        # Even a factor of 1 needs a new step. Otherwise max(x) and min(x + c) would count as two ends of one sort.
        return Scale(*terms[0])
    (x, a), (y, b) = terms
    return Mixture([x, y], x, lambda dx, dy: abs(a) * dx + abs(b) * dy)
