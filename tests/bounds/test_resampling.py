"""Resampling and pooling at random settings, against matrices that are read off the forward pass alone."""

import math
from functools import partial

import pytest
import torch
from bounds.references import ORDERS, Lambda, network_of, uppers
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from lipreg.bounds import certify, lipschitz_bound
from lipreg.bounds.rules.operation import RULES

# Close to 1 and 2 torch's kernels take shortcuts, and each takes its own.
factors = st.sampled_from([1.01, 1.1, 2.02, 2.1, 0.7, 1 / 3]) | st.floats(0.4, 3)
LINEAR = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


@st.composite
def resamplings(draw):
    axes = draw(st.sampled_from([1, 2, 2, 3]))
    size = [draw(st.integers(3, {1: 40, 2: 5, 3: 4}[axes])) for _ in range(axes)]
    if axes == 2 and draw(st.booleans()):
        size[draw(st.integers(0, 1))] = 45  # large outputs go to another kernel
    options = {"mode": draw(st.sampled_from(["nearest", "nearest-exact", "area", *LINEAR[axes] * 2]))}
    if options["mode"] in LINEAR[axes]:
        options |= {"align_corners": draw(st.booleans()), "antialias": axes == 2 and draw(st.booleans())}
    # Antialiasing to a width of 1 is not separable in torch, and gets no bound.
    scales = [max(draw(factors), 0.7 * options.get("antialias", 0)) for _ in size]
    if draw(st.integers(0, 3)) == 3:
        return size, options | {"size": [math.ceil(n * scale) for n, scale in zip(size, scales, strict=True)]}
    return size, options | {"scale_factor": scales}


def forward_matrix(function, size, channels_last=False):
    """For one of four channels, in float32."""
    basis = torch.eye(math.prod(size)).view(-1, 1, *size).repeat(1, 4, *[1] * len(size))
    basis = basis.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else basis
    return function(basis)[:, 0].flatten(1).T.double()


def assert_covers(network, matrix, size):
    """Entry by entry, as a wrong pixel can hide behind a right norm."""
    weights = torch.rand(len(matrix), dtype=torch.float64) ** 8
    changes = torch.rand(matrix.shape[1], dtype=torch.float64) ** 8
    step = network.output
    forward = step.forward(changes.view(size).expand(1, 4, *size))[0, 0].flatten()
    backward = step.backward(weights.view(step.shape[2:]).expand(step.shape))[0][0, 0].flatten()
    assert (forward >= matrix.abs() @ changes - 1e-4).all()
    assert (backward >= weights @ matrix.abs() - 1e-4).all()


@settings(max_examples=10)
@given(resamplings())
@example(([8], {"mode": "nearest", "scale_factor": 1.1}))
@example(([3, 130], {"mode": "nearest", "scale_factor": (2.2, 1.005)}))
@example(([4, 5], {"mode": "bicubic", "scale_factor": (1.1, 1.1)}))
@example(([4, 5], {"mode": "bilinear", "scale_factor": (1.1, 2.1), "antialias": True}))
def test_resampling_is_bounded_by_its_forward_in_either_memory_layout(case):
    size, options = case
    function = partial(F.interpolate, **options)
    network = network_of(Lambda(function), torch.zeros(1, 4, *size))
    assert not network.unsupported
    matrices = [forward_matrix(function, size, channels_last) for channels_last in (False, True)]
    for matrix in matrices:
        assert_covers(network, matrix, size)
    for p in ORDERS:
        norm = max(torch.linalg.matrix_norm(matrix, p).item() for matrix in matrices)
        assert norm * (1 - 1e-4) <= network.bound(p) <= norm * (2 if p == 2 else 1 + 1e-4)


@st.composite
def pools(draw):
    axes = draw(st.integers(1, 3))
    size = draw(st.lists(st.integers(2, {1: 20, 2: 7, 3: 4}[axes]), min_size=axes, max_size=axes))
    kind = draw(st.sampled_from(["Max", "Avg"]))
    if draw(st.booleans()):
        return size, getattr(nn, f"Adaptive{kind}Pool{axes}d")([draw(st.integers(1, 8)) for _ in size])
    kernel = draw(st.integers(1, min(size)))
    options = {"stride": draw(st.integers(1, 3)), "padding": draw(st.integers(0, kernel // 2))}
    options |= {"dilation": draw(st.integers(1, 2))} if kind == "Max" else {"count_include_pad": draw(st.booleans())}
    assume(options.get("dilation", 1) * (kernel - 1) < min(size))
    return size, getattr(nn, f"{kind}Pool{axes}d")(kernel, ceil_mode=draw(st.booleans()), **options)


@settings(max_examples=8)
@given(pools())
def test_pooling_is_bounded_by_its_forward(case):
    size, pool = case
    network, matrix = network_of(pool, torch.zeros(1, 4, *size)), forward_matrix(pool, size).clamp(min=0)
    assert network.bound(1) == pytest.approx(matrix.sum(0).max().item(), rel=1e-5)
    if "Avg" in type(pool).__name__:
        assert_covers(network, matrix, size)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_is_bounded_by_its_forward(mode):
    function = partial(F.pad, pad=(3, 1, 0, 2), mode=mode)
    assert_covers(network_of(Lambda(function), torch.zeros(1, 4, 3, 4)), forward_matrix(function, [3, 4]), [3, 4])


def test_both_ends_and_the_certificate_follow_the_forward():
    model = nn.Sequential(nn.Upsample(scale_factor=1.1), nn.Flatten(), nn.Linear(8, 1))
    model[2].weight.data, model[2].bias.data = torch.tensor([[1.0, 1, 0, 0, 0, 0, 0, 0]]), torch.ones(1)
    x = torch.zeros(1, 1, 8)
    result = lipschitz_bound(model, x, 1)
    assert (result.lower, result.upper) == pytest.approx((2, 2))
    assert certify(model, [(x, torch.ones(1))], 1).radii.item() == pytest.approx(0.5)


def test_an_operation_whose_backward_is_not_its_adjoint_gets_no_bound(monkeypatch):
    monkeypatch.setattr("lipreg.bounds.trace.NEAREST", [])
    monkeypatch.setitem(RULES, "upsample_nearest1d", RULES["mean"])
    assert uppers(nn.Upsample(scale_factor=1.1), torch.zeros(1, 1, 8)) == [math.inf] * 3
