"""A layer with LoRA is its merged weight. The reference is the explicit matrix of peft's own forward pass."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from reference import ORDERS, true_norm
from torch import nn
from transformers.pytorch_utils import Conv1D

from lipreg import layer_norms
from lipreg.constraints import normalize_spectrum, project_after_step

KINDS = {
    "dense": (lambda: nn.Linear(7, 4), (7,)),
    "transposed": (lambda: Conv1D(4, 7), (7,)),
    "convolution": (lambda: nn.Conv2d(2, 3, 3, padding=1), (2, 5, 5)),
    "pointwise": (lambda: nn.Conv2d(2, 3, 1), (2, 2, 2)),
    "sequence": (lambda: nn.Conv1d(2, 3, 3, padding=1), (2, 6)),
}


def adapted(*layers, **options):
    defaults = {"r": 2, "lora_alpha": 6, "target_modules": ["0"], "fan_in_fan_out": isinstance(layers[0], Conv1D)}
    return inject_adapter_in_model(LoraConfig(**defaults | options), nn.Sequential(*layers))


def adam(model):
    return torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.1)


def grow(model, optimizer, x, steps=8):
    for _ in range(steps):
        optimizer.zero_grad()
        (-model(x).float().square().mean()).backward()
        optimizer.step()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("p", ORDERS)
@settings(max_examples=3)
@given(st.floats(1.05, 2), st.booleans(), st.booleans(), st.integers(0, 99))
def test_the_merged_weight_is_held_and_only_the_adapter_changes(kind, p, room, rslora, strict, seed):
    torch.manual_seed(seed)
    build, shape = KINDS[kind]
    model, x = adapted(base := build(), use_rslora=rslora), torch.randn(8, *shape)
    frozen, before, start = base.weight.clone(), model(x), true_norm(model, p, shape)
    with project_after_step(model, optimizer := adam(model), room, p, relative=True, strict=strict):
        assert model(x).equal(before)
        grow(model, optimizer, x)
    assert start < true_norm(model, p, shape) <= room * start * (1.01 if p == 2 else 1.00001)
    assert base.weight.equal(frozen)
    if len(shape) == 1 or p != 2:
        assert layer_norms(model, p) == pytest.approx({"0": true_norm(model, p, shape)}, rel=1e-5)


@pytest.mark.parametrize("p", ORDERS)
def test_an_adapted_embedding(p):
    model, tokens = adapted(nn.Embedding(7, 4)), torch.arange(7)
    start = torch.linalg.matrix_norm(model(tokens).T, p)
    with project_after_step(model, optimizer := adam(model), 1.2, p, relative=True, layers="Embedding"):
        grow(model, optimizer, tokens)
    assert start < torch.linalg.matrix_norm(model(tokens).T, p) <= 1.2 * 1.01 * start


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize(("share", "relative"), [(1.0, True), (0.9, True), (1.0, False), (0.5, False)])
def test_a_bound_that_leaves_no_room_is_refused(p, share, relative):
    model = adapted(nn.Linear(7, 4))
    bound = share if relative else share * true_norm(model, p, (7,))
    with pytest.raises(ValueError, match="no room to learn"):
        project_after_step(model, adam(model), bound, p, relative=relative)


def test_a_trained_adapter_is_shrunk_to_the_bound_at_once():
    model = adapted(base := nn.Linear(7, 4), init_lora_weights=False)
    bound = 1.2 * true_norm(base, 2, (7,))
    assert true_norm(model, 2, (7,)) > 1.5 * bound
    project_after_step(model, adam(model), bound, 2).remove()
    assert true_norm(base, 2, (7,)) < true_norm(model, 2, (7,)) <= 1.01 * bound


def test_two_adapters_count_together():
    model = inject_adapter_in_model(LoraConfig(r=1, target_modules=["0"]), adapted(nn.Linear(7, 4)), "second")
    model[0].set_adapter(["default", "second"])
    with project_after_step(model, optimizer := adam(model), 3, math.inf):
        grow(model, optimizer, torch.randn(8, 7))
    assert 2 < true_norm(model, math.inf, (7,)) <= 3.0001


def test_a_float32_adapter_on_a_bfloat16_weight():
    model = adapted(nn.Linear(7, 4).bfloat16())
    model[0].lora_A.float(), model[0].lora_B.float()
    start = true_norm(model, 2, (7,))
    with project_after_step(model, optimizer := adam(model), 1.1, 2, relative=True):
        grow(model, optimizer, torch.randn(8, 7).bfloat16())
    assert start < true_norm(model, 2, (7,)) <= 1.1 * 1.01 * start


def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone():
    embedding, head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
    head.weight = embedding.weight
    model, frozen = adapted(embedding, head, target_modules=["1"]), embedding.weight.clone()
    start = true_norm(model[1], 2, (4,))
    with project_after_step(model, optimizer := adam(model), 1.1, 2, relative=True) as constraint:
        grow(model, optimizer, torch.arange(7))
        assert "tie" not in constraint.summary()
    assert start < true_norm(model[1], 2, (4,)) <= 1.1 * 1.01 * start
    assert embedding.weight.equal(frozen)


def test_the_summary_counts_the_layer_and_not_its_adapters_matrices():
    model = adapted(nn.Linear(7, 4), nn.Linear(4, 2))
    with project_after_step(model, adam(model), 1.1, 2, relative=True) as constraint:
        assert constraint.summary().splitlines() == [
            "Projection keeps the l2 norm at most 1.1 times its start on 1 layer(s): 1 Linear with LoRA.",
            "Left free: 1 (frozen).",
        ]


def test_a_merged_adapter_is_not_counted_twice():
    model = adapted(nn.Linear(7, 4), init_lora_weights=False)
    model[0].merge()
    assert layer_norms(model, 1) == pytest.approx({"0": true_norm(model, 1, (7,))})


def test_what_cannot_hold_an_adapter_says_so():
    model, dora = adapted(nn.Linear(7, 4)), adapted(nn.Linear(7, 4), use_dora=True)
    with pytest.raises(ValueError, match="only a projection can hold a LoRA adapter"):
        normalize_spectrum(model, adam(model))
    with pytest.raises(ValueError, match="has an adapter"):
        project_after_step(model, adam(model), 2, 2, network=True)
    with pytest.raises(ValueError, match="DoRA"):
        project_after_step(dora, adam(dora), 2, 2)
