import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import ORDERS, true_norm
from torch import nn

from lipreg import layer_norms, operator_norm


@given(st.integers(1, 30), st.integers(1, 30), st.sampled_from(ORDERS))
def test_a_dense_layer_is_exact_and_never_rounded_down(inputs, outputs, p):
    layer = nn.Linear(inputs, outputs, bias=False)
    norm, truth = operator_norm(layer, p), true_norm(layer, p, (inputs,))
    assert (norm.shape, norm.dtype, norm.requires_grad) == ((), torch.float32, False)
    assert truth * (1 - 1e-15) <= norm.item() <= truth * (1 + 2e-7)


@given(st.integers(1, 3), st.integers(1, 5), st.booleans(), st.sampled_from(ORDERS))
def test_batch_norm_is_exact(dims, channels, affine, p):
    layer = getattr(nn, f"BatchNorm{dims}d")(channels, eps=0.01, affine=affine).double()
    layer.running_var.uniform_(0, 3)
    if affine:
        layer.weight.data.normal_()
    assert operator_norm(layer, p).item() == pytest.approx(true_norm(layer, p, (channels, *[2] * dims)), rel=1e-12)


@pytest.mark.parametrize("p", [1, math.inf])
def test_weights_too_large_for_one_chunk(p):
    dense, conv = nn.Linear(1100, 2100), nn.Conv2d(512, 600, 3, groups=2).to(memory_format=torch.channels_last)
    assert operator_norm(dense, p).item() == pytest.approx(torch.linalg.matrix_norm(dense.weight.double(), p).item())
    taps = conv.weight.double().abs().sum((2, 3)).view(2, 300, 256)
    assert operator_norm(conv, p).item() == pytest.approx(torch.linalg.matrix_norm(taps, p).max().item())


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize("value", [0, math.nan])
def test_zero_and_nan_weights(p, value):
    for layer in (nn.Linear(3, 2), nn.Conv2d(2, 2, 3)):
        layer.weight.data.fill_(value)
        assert operator_norm(layer, p).item() == pytest.approx(value, nan_ok=True, abs=0)


def test_half_precision_and_autocast_do_not_blur_the_norm():
    layer = nn.Linear(300, 20).bfloat16()
    with torch.autocast("cpu"):
        assert operator_norm(layer, 2).item() == pytest.approx(true_norm(layer, 2, (300,)), rel=1e-6)


def test_layer_norms_use_each_input_size_and_leave_the_model_alone():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.BatchNorm2d(2), nn.Dropout().eval(), nn.Conv2d(2, 2, 3, 1, 1))
    before = copy.deepcopy(model.state_dict())
    norms = layer_norms(model, 2, torch.randn(3, 1, 6, 6))
    shapes = {"0": (1, 6, 6), "1": (2, 3, 3), "3": (2, 3, 3)}
    assert norms == pytest.approx({name: true_norm(model[int(name)], 2, shape) for name, shape in shapes.items()})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [module.training for module in model] == [True, True, False, True]
    assert not model[0]._forward_pre_hooks


def test_measuring_does_not_advance_a_parametrization():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(40, 40))
    before = copy.deepcopy(layer.state_dict())
    assert operator_norm(layer, 2).item() == pytest.approx(layer_norms(layer, 2)[""])
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layer", "p", "error", "message"),
    [
        (nn.Linear(2, 2), 3, ValueError, "p must be 1, 2 or 'inf', got 3"),
        (nn.Linear(2, 2), True, ValueError, "p must be"),
        (nn.LayerNorm(2), 2, TypeError, "LayerNorm is not one linear operator"),
        (nn.BatchNorm1d(2, track_running_stats=False), 2, TypeError, "with running statistics"),
        (nn.GRU(2, 2), 2, TypeError, "layer_norms measures its parts: weight_ih_l0, weight_hh_l0"),
        (nn.LazyLinear(2), 2, ValueError, "has no weight yet"),
        (torch.ones(2, 2), 2, TypeError, "takes a layer"),
    ],
)
def test_bad_arguments_are_named(layer, p, error, message):
    with pytest.raises(error, match=message):
        operator_norm(layer, p)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("edit", [{"stride": 1}, {"stride": [1, 1], "dilation": (2, 2), "padding": (2, 2)}])
def test_a_convolution_whose_settings_were_assigned_afterwards(edit, mode):
    layer = nn.Conv2d(2, 2, 3, stride=2, padding=1, padding_mode=mode)
    vars(layer).update(edit)
    assert operator_norm(layer, 2, (2, 4, 4)).item() == pytest.approx(true_norm(layer, 2, (2, 4, 4)))
