import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import ORDERS, convolutions, explicit_matrix, true_norm
from torch import nn

from lipreg import operator_norm
from lipreg.norms import Convolution
from lipreg.norms.fourier import fourier_bound


def by_fourier(layer, shape):
    """The bound that large inputs get; `operator_norm` would use the explicit matrix of these small ones."""
    operator = Convolution.of(layer).at(shape)
    return fourier_bound(operator.blocks(layer.weight.detach().double()), operator.axes)


@settings(max_examples=400)
@given(convolutions())
def test_no_norm_is_below_that_of_the_explicit_matrix(case):
    layer, shape = case
    matrix = explicit_matrix(layer, shape)
    for p in ORDERS:
        truth = torch.linalg.matrix_norm(matrix, p) * (1 - 1e-12)
        assert operator_norm(layer, p, shape) >= truth
        assert operator_norm(layer, p) >= truth
        assert p != 2 or by_fourier(layer, shape) >= truth


@settings(max_examples=150)
@given(convolutions())
def test_products_match_the_explicit_matrix(case):
    layer, shape = case
    operator, weight, matrix = Convolution.of(layer).at(shape), layer.weight.detach(), explicit_matrix(layer, shape)
    u, v = (torch.randn(n, dtype=torch.float64) for n in matrix.shape)
    torch.testing.assert_close(operator.apply(weight, v), matrix @ v)
    torch.testing.assert_close(operator.adjoint(weight, u), u @ matrix)
    outer = torch.zeros_like(weight)
    operator.add_outer_(outer, u, v)
    torch.testing.assert_close(outer, torch.autograd.grad(layer(v.view(1, *shape)).flatten() @ u, layer.weight)[0])


@settings(max_examples=150)
@given(convolutions())
def test_l1_and_linf_are_exact_at_stride_one_with_zero_padding(case):
    layer, _ = case
    layer = type(layer)(
        layer.in_channels, layer.out_channels, layer.kernel_size, dilation=layer.dilation, groups=layer.groups
    )
    shape = (layer.in_channels, *(2 * (k - 1) * d + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)))
    if math.prod(shape) < 600:
        for p in (1, math.inf):
            assert operator_norm(layer, p).item() == pytest.approx(true_norm(layer, p, shape), rel=1e-6)


EDGE = torch.tensor([1.0, 0, -1])
CORNER = torch.tensor([[1.0, 0, 0], [0, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    ("kernel", "options", "size", "truth"),
    [
        (EDGE.outer(EDGE), {"padding": 1}, 6, 3.247),
        (torch.ones(2, 2), {"stride": 2, "dilation": 2}, 12, 3.732),
        (CORNER, {"padding": 1, "padding_mode": "reflect"}, 6, 2),
        (CORNER, {"padding": 1, "padding_mode": "replicate"}, 6, 2),
        (torch.ones(3, 3), {"padding": 1, "padding_mode": "reflect"}, 6, 9.690),
        (torch.ones(5, 5), {"padding": 2, "padding_mode": "replicate"}, 6, 25.73),
        (torch.ones(3, 3), {"padding": 2, "padding_mode": "circular"}, 6, 12.87),
    ],
)
def test_cases_where_the_tempting_answer_is_too_low(kernel, options, size, truth):
    layer, shape = nn.Conv2d(1, 1, len(kernel), **options), (1, size, size)
    layer.weight.data[0, 0] = kernel
    exact = true_norm(layer, 2, shape)
    assert exact == pytest.approx(truth, rel=1e-3)
    assert min(operator_norm(layer, 2, shape), operator_norm(layer, 2), by_fourier(layer, shape)) >= exact


@pytest.mark.parametrize(
    ("layer", "shape", "slack"),
    [
        (lambda: nn.Conv1d(3, 4, 5, padding=2), (3, 200), 1.002),
        (lambda: nn.Conv1d(4, 6, 4, stride=3, dilation=2, groups=2), (4, 300), 1.002),
        (lambda: nn.ConvTranspose1d(4, 2, 5, stride=2), (4, 150), 1.002),
        (lambda: nn.Conv2d(2, 3, 3, padding=1), (2, 24, 24), 1.025),
    ],
)
def test_l2_is_tight_on_a_large_input(layer, shape, slack):
    layer = layer()
    truth = true_norm(layer, 2, shape)
    assert truth <= by_fourier(layer, shape) <= slack * truth
    assert truth <= operator_norm(layer, 2) <= slack * truth


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 2), st.integers(0, 2)), min_size=1, max_size=2
    )
)
def test_l2_is_exact_for_circular_same_padding_at_a_whole_number_of_strides(axes):
    halves, strides, dilations, extra = torch.tensor(axes).T
    options = (2 * halves + 1, strides, halves * dilations, dilations)
    layer = getattr(nn, f"Conv{len(axes)}d")(2, 3, *(each.tolist() for each in options), padding_mode="circular")
    shape = (2, *(strides * (halves * dilations + extra)).tolist())
    assert by_fourier(layer, shape) == pytest.approx(true_norm(layer, 2, shape), rel=1e-8)


@settings(max_examples=30)
@given(convolutions(), st.integers(200, 206))
def test_l2_on_a_long_input_is_within_the_root_of_the_copies_that_padding_makes(case, size):
    layer, shape = case
    assume(len(shape) == 2)
    shape = (shape[0], size)
    copies = {"zeros": 1, "replicate": 1 + max(*Convolution.of(layer).padding[0])}.get(layer.padding_mode, 2)
    assert by_fourier(layer, shape) <= 1.01 * math.sqrt(copies) * true_norm(layer, 2, shape)


@settings(max_examples=40)
@given(convolutions())
def test_l2_for_any_size_is_within_the_stated_share_of_the_limit(case):
    like, _ = case
    axes = len(like.kernel_size)
    layer = getattr(nn, f"Conv{axes}d")(1, 1, like.kernel_size).double()
    limit = torch.fft.rfftn(layer.weight.detach()[0, 0], [{1: 8192, 2: 256, 3: 48}[axes]] * axes).abs().max()
    assert limit <= operator_norm(layer, 2) <= {1: 1.00031, 2: 1.01, 3: 1.06}[axes] * limit


@settings(max_examples=40)
@given(convolutions(), st.sampled_from([1e-200, 1e-30, 1e30, 1e200]))
def test_l2_scales_with_the_weight(case, scale):
    layer, shape = case
    expected = [operator_norm(layer, 2, shape).item(), by_fourier(layer, shape)]
    layer.weight.data *= scale
    assert [operator_norm(layer, 2, shape).item() / scale, by_fourier(layer, shape) / scale] == pytest.approx(expected)


@pytest.mark.parametrize("kernel", [[1.0, 1, 1], [1.0, 0, -1], [1.0, 0, 0, 0, 1], [1.0, 1]])
def test_a_capped_input_loses_under_a_quarter_percent(kernel):
    layer = nn.Conv1d(1, 1, len(kernel))
    layer.weight.data[0, 0] = torch.tensor(kernel)
    (size,) = Convolution.of(layer).at((1000,)).capped().size
    assert size < 200
    assert true_norm(layer, 2, (1, size)) >= 0.9975 * true_norm(layer, 2, (1, 1000))


def test_an_input_smaller_than_the_kernel_is_refused():
    with pytest.raises(ValueError, match=r"at least \(5, 5\)"):
        operator_norm(nn.Conv2d(1, 1, 5), 2, (1, 3, 8))
