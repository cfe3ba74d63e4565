import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lipreg.functional import margin_loss


def by_loop(logits, labels, head, radius, temperature):
    total = 0
    for z, y in zip(logits, labels, strict=True):
        distances = [(z[y] - z[j]) / (head[y] - head[j]).norm() for j in range(len(z)) if j != y]
        total += temperature * torch.log(1 + sum(torch.exp((radius - d) / temperature) for d in distances))
    return total / len(logits)


def case(classes=4, samples=6, dtype=torch.float64):
    torch.manual_seed(classes * samples)
    return nn.Linear(5, classes, dtype=dtype), torch.randn(samples, 5, dtype=dtype), torch.randint(classes, (samples,))


@settings(max_examples=30)
@given(classes=st.integers(2, 5), samples=st.integers(1, 4), radius=st.floats(0, 3), temperature=st.floats(0.1, 2))
def test_value_and_gradient_equal_the_formula(classes, samples, radius, temperature):
    head, x, y = case(classes, samples)
    values = [loss(head(x), y, head.weight, radius, temperature) for loss in (margin_loss, by_loop)]
    torch.testing.assert_close(*((value, torch.autograd.grad(value, list(head.parameters()))) for value in values))


@pytest.mark.parametrize(("scale", "shift"), [(1e-4, 0), (1e8, 0), (1, 100)])
def test_the_heads_scale_and_what_its_rows_share_do_not_matter(scale, shift):
    head, x, y = case(dtype=torch.float32)
    value = margin_loss(scale * head(x), y, scale * head.weight + shift, 1.0, 0.3)
    assert value.item() == pytest.approx(by_loop(head(x), y, head.weight, 1.0, 0.3).item(), rel=1e-3)


def test_one_logit_is_class_1_against_class_0():
    head, x, y = case(2)
    z, w = head(x), head.weight
    torch.testing.assert_close(margin_loss(z[:, 1] - z[:, 0], y, w[1:] - w[:1], 1.0, 0.3), by_loop(z, y, w, 1.0, 0.3))


@pytest.mark.parametrize("equal_rows", [0, 2, 4])
def test_it_stays_finite_at_a_low_temperature_and_with_equal_rows(equal_rows):
    head, x, y = case(dtype=torch.float32)
    head.weight.data[:equal_rows] = 0
    value = margin_loss(head(x), y, head.weight, 1.0, 1e-4)
    assert all(each.isfinite().all() for each in (value, *torch.autograd.grad(value, list(head.parameters()))))


def test_autocast_does_not_round_the_distances():
    head, x, y = case(dtype=torch.float32)
    logits = head(x)
    with torch.autocast("cpu"):
        value = margin_loss(logits, y, head.weight, 1.0, 0.3)
    torch.testing.assert_close(value, by_loop(logits, y, head.weight, 1.0, 0.3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head": nn.Identity()}, "last layer's weight"),
        ({"head": torch.ones(5, 4)}, "a row for each of 4 logits"),
        ({"labels": torch.ones(6, 4)}, "a class index for each of 6 samples"),
        ({"radius": -1}, "radius must be"),
        ({"temperature": 0}, "temperature must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    head, x, y = case()
    with pytest.raises((TypeError, ValueError), match=message):
        margin_loss(head(x), **{"labels": y, "head": head.weight, "radius": 1, "temperature": 1} | change)
