"""Registered classes, Hugging Face's Conv1D, embeddings and normalization gains, against their explicit matrices."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ORDERS, true_norm
from torch import nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from lipreg import layer_norms, operator_norm, register_layer
from lipreg.constraints import normalize_spectrum, project_after_step

RULES = [(p, method) for p in ORDERS for method in ("rescale", "clip")] + [(2, "orthogonal")]


def contraction(shape, output_axis):
    """A layer of a new class, which sums over all axes of its parameter but one."""

    class Contraction(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(shape))

        def forward(self, x):
            return x @ self.kernel.movedim(output_axis, -1).flatten(0, -2)

    return register_layer(Contraction, weight="kernel", output_axis=output_axis)()


def grow(model, optimizer, x, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        (-model(x).square().mean()).backward()
        optimizer.step()


def one_hot_norm(embedding, p):
    return torch.linalg.matrix_norm(embedding(torch.arange(embedding.num_embeddings)).T.double(), p).item()


@settings(max_examples=60)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.data(), st.sampled_from(RULES), st.integers(0, 99))
def test_a_registered_layer_is_measured_and_held(shape, data, rule, seed):
    torch.manual_seed(seed)
    (p, method), axis = rule, data.draw(st.integers(-len(shape), len(shape) - 1))
    layer, inputs = contraction(shape, axis), math.prod(shape) // shape[axis]
    start = true_norm(layer, p, (inputs,))
    assert layer_norms(layer, p) == pytest.approx({"kernel": start}, rel=1e-5)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    with project_after_step(layer, optimizer, start / 2, p, method=method):
        grow(layer, optimizer, torch.randn(8, inputs))
    assert true_norm(layer, p, (inputs,)) == pytest.approx(start / 2, rel=0.01)


def test_a_class_may_have_several_matrices_and_passes_them_to_its_subclasses():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.gate = nn.Parameter(torch.ones(2, 3)), nn.Parameter(torch.ones(5, 2))

    class Child(Gate):
        pass

    register_layer(register_layer(Gate), weight="gate", output_axis=1)
    assert layer_norms(nn.Sequential(Child()), "inf", layers=Gate) == {"0": 3, "0.gate": 5}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"cls": nn.Identity()}, TypeError, "subclass of nn.Module"),
        ({"weight": torch.ones(2, 2)}, TypeError, "parameter's name"),
        ({"output_axis": 0.5}, (TypeError, ValueError), "output_axis"),
        ({"weight": "wieght"}, ValueError, "wieght"),
        ({"weight": "bias"}, ValueError, "two or more axes"),
        ({"output_axis": 2}, ValueError, "output_axis=2"),
    ],
)
def test_a_wrong_registration_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        layer_norms(register_layer(**{"cls": type("Custom", (nn.Linear,), {})} | arguments)(2, 3), 2)


@pytest.mark.parametrize(("p", "method"), RULES)
def test_conv1d_trains_as_its_transpose_in_a_linear_layer_does(p, method):
    layer, linear, x = Conv1D(3, 7), nn.Linear(7, 3), torch.randn(8, 7)
    layer.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    assert operator_norm(layer, p).item() == pytest.approx(true_norm(layer, p, (7,)), rel=1e-5)
    for each in (layer, linear):
        with project_after_step(each, optimizer := torch.optim.SGD(each.parameters(), 0.1), 0.6, p, method=method):
            grow(each, optimizer, x)
    torch.testing.assert_close(layer(x), linear(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("selector", "names"), [(None, "012"), ("Conv*", "1"), ("Conv1D", "0"), (Conv1D, "0"), ("Linear", "02")]
)
def test_conv1d_is_selected_as_a_dense_layer(selector, names):
    model = nn.Sequential(Conv1D(3, 3), nn.Conv1d(3, 3, 1), nn.Linear(3, 3))
    assert "".join(layer_norms(model, 1, layers=selector)) == names


@pytest.mark.parametrize(("p", "method"), RULES)
def test_an_embedding_is_a_matrix_on_one_hot_vectors(p, method):
    embedding = nn.Embedding(7, 3)
    start = one_hot_norm(embedding, p)
    assert layer_norms(embedding, p, layers="Embedding") == pytest.approx({"": start}, rel=1e-5)
    optimizer = torch.optim.SGD(embedding.parameters(), 0.1)
    with project_after_step(embedding, optimizer, start / 2, p, method=method, layers="Embedding"):
        grow(embedding, optimizer, torch.arange(7))
    assert one_hot_norm(embedding, p) == pytest.approx(start / 2, rel=0.01)


@pytest.mark.parametrize("method", ["rescale", "clip", "orthogonal"])
def test_an_embedding_with_sparse_gradients_is_projected(method):
    embedding = nn.Embedding(7, 3, sparse=True)
    optimizer = torch.optim.SparseAdam(embedding.parameters(), 0.1)
    with project_after_step(embedding, optimizer, 2, 2, layers="Embedding", method=method):
        grow(embedding, optimizer, torch.arange(7))
    assert one_hot_norm(embedding, 2) == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("method", ["rescale", "clip"])
@pytest.mark.parametrize("p", ORDERS)
def test_gains_are_held_when_they_are_named(p, method):
    model = nn.Sequential(nn.LayerNorm(4), nn.RMSNorm(4), nn.GroupNorm(2, 6), nn.LayerNorm((6, 4)))
    gains = [nn.init.normal_(layer.weight, std=2).detach().clone() for layer in model]
    largest = {str(index): gain.abs().max().item() for index, gain in enumerate(gains)}
    assert layer_norms(model, p, layers="*Norm") == pytest.approx(largest)
    project_after_step(model, torch.optim.SGD(model.parameters()), 1, p, layers="*Norm", method=method).remove()
    for layer, gain in zip(model, gains, strict=True):
        torch.testing.assert_close(layer.weight, gain.clamp(-1, 1) if method == "clip" else gain / gain.abs().max())


@pytest.mark.parametrize("layers", [None, "*"])
def test_embeddings_and_gains_are_left_out_unless_named_and_that_is_said(layers):
    model = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    said = r"0 \(select 'Embedding' to include it\); 1 \(select 'LayerNorm' to include it\)"
    with pytest.warns(UserWarning, match=said) as caught:
        assert list(layer_norms(model, 2)) == ["2"]
    with project_after_step(model, torch.optim.SGD(model.parameters()), 1, 2, layers=layers) as constraint:
        assert list(constraint.bounds) == ["2"]
        assert str(caught[0].message).partition(": ")[2] in constraint.summary()


@pytest.mark.parametrize("method", ["rescale", "clip", "orthogonal"])
def test_a_relative_bound_leaves_a_layer_free_that_starts_at_zero(method):
    nn.init.zeros_((layer := nn.Linear(3, 2)).weight)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    with pytest.warns(UserWarning, match="left free"):
        constraint = project_after_step(layer, optimizer, 1, 2, relative=True, method=method)
    with constraint:
        grow(layer, optimizer, torch.randn(8, 3))
    assert 0 < true_norm(layer, 2, (3,)) < math.inf


def language_model():
    model = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7, bias=False))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("p", ORDERS)
def test_a_tied_head_and_embedding_both_meet_their_bounds(p):
    model = language_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with project_after_step(model, optimizer, 2, p, layers=["Embedding", "Linear"]):
        grow(model, optimizer, torch.arange(7))
    assert max(one_hot_norm(model[0], p), true_norm(model[1], p, (3,))) == pytest.approx(2, rel=0.01)
    assert model[1].weight is model[0].weight


def test_the_summary_names_an_embedding_that_changes_with_the_head():
    model = language_model()
    with project_after_step(model, torch.optim.SGD(model.parameters()), 2, 2) as constraint:
        assert "Changed through a tie: 0 (with 1)" in constraint.summary()


@settings(max_examples=10)
@given(st.lists(st.floats(0.5, 3), min_size=3, max_size=3), st.booleans(), st.integers(0, 99))
def test_each_layer_is_normalized_to_its_own_scale(scales, relative, seed):
    """The reference divides by the largest singular value in its forward pass."""
    torch.manual_seed(seed)
    model, x = nn.Sequential(nn.Embedding(5, 4), Conv1D(3, 4), nn.Linear(3, 2), nn.Linear(2, 2)), torch.arange(5)
    nn.init.normal_(model[1].weight)
    raw, mapping = copy.deepcopy(model), dict(zip(["Embedding", "Conv1D", "2"], scales, strict=True))
    norms = [
        scale * (torch.linalg.matrix_norm(layer.weight, 2).item() if relative else 1)
        for scale, layer in zip(scales, raw, strict=False)
    ]

    def reference(x):
        a, b, c = (n * m.weight / torch.linalg.matrix_norm(m.weight, 2) for n, m in zip(norms, raw, strict=False))
        return raw[3](F.linear(a[x] @ b + raw[1].bias, c, raw[2].bias))

    grow(reference, torch.optim.SGD(raw.parameters(), 1e-3), x)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with normalize_spectrum(model, optimizer, scale=mapping, relative=relative, iterations=8) as constraint:
        grow(model, optimizer, x)
        assert list(constraint.bounds.values()) == pytest.approx(norms, rel=1e-3)
    torch.testing.assert_close(model(x), reference(x), rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("has_example", [False, True])
def test_a_relative_scale_of_one_starts_from_the_same_outputs_and_keeps_each_norm(has_example):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Flatten(), nn.Linear(48, 2)), torch.randn(8, 2, 4, 4)

    def norms():
        return [true_norm(model[0], 2, (2, 4, 4)), true_norm(model[2], 2, (48,))]

    before, start, optimizer = model(x), norms(), torch.optim.Adam(model.parameters(), 0.03)
    with normalize_spectrum(model, optimizer, relative=True, example_input=x if has_example else None):
        torch.testing.assert_close(model(x), before)
        grow(model, optimizer, x)
    assert norms() == pytest.approx(start, rel=0.01)
