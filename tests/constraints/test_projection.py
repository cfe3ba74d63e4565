import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ORDERS, convolutions, true_norm
from torch import nn
from training import assert_identical, loader, small_cnn, train, true_norms

from lipreg import layer_norms
from lipreg.constraints import project_after_step

pytestmark = pytest.mark.filterwarnings("ignore:The first projection")


def attach(model, *args, **kwargs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    return optimizer, project_after_step(model, optimizer, *args, **kwargs)


@settings(max_examples=80)
@given(convolutions(), st.sampled_from(ORDERS), st.sampled_from(["rescale", "clip"]))
def test_any_convolution_is_feasible_before_its_first_forward_and_after_real_steps(case, p, method):
    layer, shape = case
    optimizer, handle = attach(layer, 0.3, p, method=method)
    assert true_norm(layer, p, shape) <= 0.3 * (1 + 1e-9)
    for _ in range(2):
        optimizer.zero_grad()
        (-layer(torch.randn(2, *shape, dtype=torch.float64)).square().sum()).backward()
        optimizer.step()
    handle.remove()
    assert true_norm(layer, p, shape) <= 0.3 * (1.002 if p == 2 else 1 + 1e-9)


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from(ORDERS), st.floats(0.2, 4))
def test_clipping_shrinks_only_what_exceeds_the_bound(rows, columns, p, bound):
    layer = nn.Linear(columns, rows).double()
    optimizer, _ = attach(layer, bound, p, method="clip")
    weight = layer.weight.data.normal_().clone()
    optimizer.step()
    if p == 2:
        left, values, right = torch.linalg.svd(weight, full_matrices=False)
        expected = left * values.clamp(max=bound) @ right
    else:
        expected = weight.renorm(1, 1 if p == 1 else 0, bound)
    torch.testing.assert_close(layer.weight.data, expected, rtol=1e-6, atol=1e-9)


def test_clipping_a_convolution_spares_its_feasible_channels():
    layer = nn.Conv1d(2, 2, 3, padding=1, groups=2)
    layer.weight.data = torch.tensor([[[0.5, 1, 0.5]], [[0.1, 0.3, -0.1]]])
    attach(layer, 1, 2, method="clip", example_input=torch.zeros(1, 2, 20))
    assert true_norm(layer, 2, (2, 20)) == pytest.approx(1, rel=1e-3)
    assert layer.weight[1, 0].tolist() == pytest.approx([0.1, 0.3, -0.1], rel=0.01)  # rescaling would halve them


def test_clipping_batch_norm_keeps_the_feasible_channels():
    layer = nn.BatchNorm1d(3, eps=0.0)
    layer.weight.data, layer.running_var = torch.tensor([-8.0, 1, 3]), torch.tensor([4.0, 1, 9])
    attach(layer, 2, 1, method="clip")
    assert layer.weight.tolist() == [-4, 1, 3]


@pytest.mark.parametrize("method", ["rescale", "clip"])
@pytest.mark.parametrize("p", ORDERS)
def test_a_bound_that_never_binds_changes_no_bit(p, method):
    free, held = small_cnn(), small_cnn()
    train(free, torch.optim.SGD(free.parameters(), lr=0.3))
    optimizer, handle = attach(held, 1000, p, method=method)
    train(held, optimizer)
    handle.remove()
    assert_identical(held, free)


@pytest.mark.parametrize("p", ORDERS)
def test_layer_norms_serve_as_a_bound_that_the_model_meets(p):
    model, x = small_cnn(), torch.zeros(1, 1, 6, 6)
    _, handle = attach(model, layer_norms(model, p, x), p, example_input=x)
    assert_identical(model, small_cnn())
    assert handle.bounds == pytest.approx(layer_norms(model, p, x))


def test_the_shrinking_for_an_unknown_input_size_is_undone_once_it_is_known():
    model = small_cnn()
    original = copy.deepcopy(model.state_dict())
    _, handle = attach(model, true_norms(model, 2), 2)
    assert not torch.allclose(model[3].weight, original["3.weight"])
    model.eval()(torch.zeros(1, 1, 6, 6))
    handle.settle()
    torch.testing.assert_close(model.state_dict(), original)


def test_weights_loaded_before_the_first_forward_are_not_scaled_up():
    layer = nn.Conv1d(1, 1, 3)
    _, handle = attach(layer, 0.1, 2)
    layer.weight.data.fill_(0.01)
    layer(torch.zeros(1, 1, 9))
    handle.settle()
    assert torch.equal(layer.weight, torch.full((1, 1, 3), 0.01))


def test_the_first_match_wins_and_the_rest_is_free():
    model = small_cnn()
    _, handle = attach(model, {"3": 0.5, nn.Conv2d: 0.25, "Linear": math.inf}, "inf")
    assert handle.bounds == {"0": 0.25, "3": 0.5}
    assert layer_norms(model, "inf") == pytest.approx(layer_norms(small_cnn(), "inf") | handle.bounds)


@pytest.mark.parametrize("method", ["rescale", "clip"])
@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize("factor", [1, 0.5])
def test_a_relative_bound_is_a_multiple_of_the_norm_at_the_start(factor, p, method):
    model = small_cnn()
    start = true_norms(model, 2) if p == 2 else layer_norms(model, p)
    optimizer, handle = attach(model, factor, p, relative=True, method=method)
    if factor == 1:
        assert_identical(model, small_cnn())
    train(model, optimizer, epochs=2)
    handle.settle()
    assert handle.bounds == pytest.approx({name: factor * start[name] for name in "036"}, rel=1e-3)
    assert all(true_norms(model, p)[name] <= 1.002 * bound for name, bound in handle.bounds.items())


@pytest.mark.parametrize(("layers", "held"), [("*", "036"), (["6", "BatchNorm*"], "16"), ("1", "1")])
def test_a_relative_bound_takes_batch_norm_only_by_name(layers, held):
    assert list(attach(small_cnn(), 1, 1, relative=True, layers=layers)[1].bounds) == list(held)


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize("kind", ["absolute", "relative", "measured"])
def test_a_zero_weight_can_learn(kind, p, recwarn):
    model = small_cnn()
    model[6].weight.data.zero_()
    optimizer, handle = attach(
        model, layer_norms(model, p) if kind == "measured" else 1, p, relative=kind == "relative"
    )
    train(model, optimizer)
    handle.remove()
    assert model[6].weight.norm() > 0.01
    assert any("'6' is left free" in str(warning.message) for warning in recwarn) == (kind != "absolute")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", ["rescale", "clip"])
def test_a_strict_bound_leaves_a_wide_zero_weight_alone(method, dtype):
    layer = nn.Linear(100, 100, dtype=dtype)
    nn.init.zeros_(layer.weight)
    optimizer, _ = attach(layer, 1, 2, method=method, strict=True)
    layer.weight.grad = torch.zeros_like(layer.weight)
    optimizer.step()
    assert not layer.weight.any()


def test_a_heavy_first_projection_is_reported():
    model = nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 1))
    model[0].weight.data.fill_(10)
    with pytest.warns(UserWarning, match=r"heavily: 0 20x\. .*relative=True"):
        attach(model, 1, "inf")


@pytest.mark.parametrize("method", ["rescale", "clip"])
@pytest.mark.parametrize("p", ORDERS)
def test_bfloat16_weights_end_inside_the_bound(p, method):
    layer = nn.Linear(64, 32).bfloat16()
    bound = true_norm(layer, p, (64,)) / 1.001
    attach(layer, bound, p, method=method)
    assert 0.98 * bound <= true_norm(layer, p, (64,)) <= bound


@pytest.mark.parametrize("p", ORDERS)
def test_recurrent_and_attention_weights(p):
    model = nn.ModuleList([nn.LSTM(4, 4), nn.MultiheadAttention(4, 2)])
    optimizer, handle = attach(model, 0.5, p)
    for _ in range(3):
        hidden = model[0](torch.randn(5, 2, 4))[0]
        (-model[1](hidden, hidden, hidden)[0].square().sum()).backward()
        optimizer.step()
    handle.remove()
    matrices = [
        model[0].weight_ih_l0,
        model[0].weight_hh_l0,
        *model[1].in_proj_weight.chunk(3),
        model[1].out_proj.weight,
    ]
    assert [torch.linalg.matrix_norm(w, p).item() for w in matrices] == pytest.approx([0.5] * 6, rel=1e-2)


def test_a_weight_tied_to_its_transpose_is_feasible_both_ways():
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.ConvTranspose1d(8, 2, 3))
    model[1].weight = model[0].weight
    attach(model, 0.5, "inf")
    assert model[1].weight is model[0].weight
    assert max(true_norm(model[0], math.inf, (2, 9)), true_norm(model[1], math.inf, (8, 9))) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"bound": -1}, ValueError, "bound must be a positive number, got -1"),
        ({"bound": 0}, ValueError, "positive"),
        ({"bound": math.nan}, ValueError, "positive"),
        ({"bound": "2"}, TypeError, "positive number, got '2'"),
        ({"bound": {"Linear": -2}}, ValueError, "The bound for 'Linear'"),
        ({"bound": {"Conv1d": 2}}, ValueError, "'Conv1d' matches no layer"),
        ({"bound": {"Linear": 0}}, ValueError, "0 would erase the layer"),
        ({"bound": {}}, ValueError, "No layer is selected"),
        ({"p": "fro"}, ValueError, "p must be 1, 2 or 'inf'"),
        ({"method": "cut"}, ValueError, "'rescale', 'clip' or 'orthogonal', got 'cut'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        attach(small_cnn(), **{"bound": 1, "p": 1} | arguments)


def test_only_the_stepping_optimizers_weights_are_touched():
    model = small_cnn()
    first, last = (torch.optim.SGD(part.parameters(), lr=1) for part in (model[:6], model[6]))
    for optimizer in (first, last):
        project_after_step(model, optimizer, 0.5, 1)
    features = model[:6](next(iter(loader()))[0])
    model[6](features.detach()).sum().backward()
    last.step()
    features.sum().backward()  # would fail if a weight that this graph saved had been written
    assert model[3].weight.grad.any()
