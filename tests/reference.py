"""Independent references: a layer's explicit matrix, and random layers to try against it."""

import copy
import math

import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch import nn

ORDERS = [1, 2, math.inf]


def explicit_matrix(layer, input_shape):
    """The Jacobian of an affine layer in eval mode, in float64, from its outputs on a basis."""
    layer = copy.deepcopy(layer).double().eval()
    basis = torch.eye(math.prod(input_shape), dtype=torch.float64).view(-1, *input_shape)
    with torch.no_grad():
        return (layer(basis) - layer(torch.zeros_like(basis[:1]))).flatten(1).T


def true_norm(layer, p, input_shape):
    return torch.linalg.matrix_norm(explicit_matrix(layer, input_shape), p).item()


@st.composite
def convolutions(draw):
    """A float64 convolution of any kind, and the shape of an input that it accepts."""
    dims = draw(st.integers(1, 3))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * dims))

    groups = draw(st.integers(1, 2))
    channels = [groups * draw(st.integers(1, 3 if dims < 3 else 2)) for _ in range(2)]
    options = {"stride": per_axis(1, 3), "dilation": per_axis(1, 3), "padding": per_axis(0, 3), "groups": groups}
    if transposed := draw(st.booleans()):
        limits = map(max, options["stride"], options["dilation"])
        options["output_padding"] = tuple(draw(st.integers(0, limit - 1)) for limit in limits)
    else:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
        if draw(st.integers(0, 4)) == 4:
            options |= {"stride": 1, "padding": "same"}
    cls = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    torch.manual_seed(draw(st.integers(0, 2**16)))
    layer = cls(*channels, per_axis(1, {1: 5, 2: 4, 3: 2}[dims]), dtype=torch.float64, **options)
    if draw(st.booleans()):  # with weights of one sign nothing cancels, which is when bounds are tight
        layer.weight.data.abs_()
    shape = (channels[0], *per_axis(1, {1: 40, 2: 8, 3: 4}[dims]))
    try:
        assume(0 < layer(torch.zeros(1, *shape, dtype=torch.float64)).numel() < 4000)
    except RuntimeError:
        assume(False)
    return layer, shape
