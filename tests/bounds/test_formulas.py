"""Entrywise functions that are written by hand, against their slopes on a fine grid."""

import math

import pytest
import torch
from bounds.references import Lambda, network_of, uppers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from lipreg.bounds import WorstCase

GRID = torch.linspace(-30, 30, 120_001, dtype=torch.float64)

TIGHT = {
    "lipswish": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "tanh_gelu": lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))),
    "mish": lambda x: x * F.softplus(x).tanh(),
    "hardswish": lambda x: x * (F.relu6(x + 3) / 6),
    "open_clamp": lambda x: x * x.clamp(0, math.inf).tanh(),
    "softsign": F.softsign,
    "gaussian": lambda x: torch.exp(-x.square()),
    "leaky": lambda x: torch.maximum(x, 0.1 * x),
}


def slopes_of(function):
    return function(GRID).diff() / GRID.diff()


@pytest.mark.parametrize("name", TIGHT)
def test_known_functions_get_their_slopes(name):
    step, slopes = network_of(Lambda(TIGHT[name]), torch.zeros(1, 2)).output, slopes_of(TIGHT[name])
    assert slopes.min() - 2e-3 <= step.low <= slopes.min() + 1e-9
    assert slopes.max() - 1e-9 <= step.high <= slopes.max() + 2e-3


GATES = [torch.sigmoid, torch.tanh, torch.erf, torch.atan, torch.sin, torch.cos, F.hardsigmoid, F.hardtanh]
UNARY = [*GATES, torch.abs, torch.relu, F.elu, F.softplus, lambda x: 1 - 2.5 * x, lambda x: x.clamp(-1, 2)]
BINARY = [
    *(torch.add, torch.sub, torch.maximum, torch.minimum),
    *(lambda a, b: a * b.sigmoid(), lambda a, b: a.tanh() * b.cos(), lambda a, b: a / (2 + b.tanh())),
]


@settings(max_examples=6)
@given(st.lists(st.tuples(*map(st.sampled_from, [UNARY, BINARY])), min_size=1, max_size=3))
def test_random_formulas_stay_below_their_bound(plan):
    def function(x):
        y = x
        for unary, binary in plan:
            y = binary(unary(y), x)
        return y

    assert slopes_of(function).abs().max() <= min(uppers(Lambda(function), torch.zeros(1, 2))) + 1e-9


class Swish(nn.Module):
    def __init__(self, beta):
        super().__init__()
        self.beta = nn.Parameter(beta)

    def forward(self, x):
        return x * torch.sigmoid_(x * F.softplus(self.beta)) / 1.1


def test_a_learned_factor_may_differ_by_channel_and_have_any_size():
    model, x = Swish(torch.tensor([-60, -2, 0.5, 1e30])[:, None]), torch.zeros(1, 4, 3)
    assert uppers(model, x) == pytest.approx([slopes_of(F.silu).max().item() / 1.1] * 3, rel=2e-4)


def test_a_formula_follows_its_learned_constants():
    gate = nn.Linear(1, 1)
    worst = WorstCase(Lambda(lambda x, gate: (gate.bias * x).tanh() * x.sigmoid(), gate), torch.zeros(1, 2), 2)
    for value in (1.0, 9.0):
        gate.bias.data.fill_(value)
        expected = slopes_of(lambda x, value=value: (value * x).tanh() * x.sigmoid()).max().item()
        assert worst.bound({}) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sin(),
        lambda x: x * (1 + x * x).log(),
        lambda x: x / x.abs(),
        lambda x: (1 / (x - 0.3)).tanh(),
        lambda x: x.abs().sqrt(),
    ],
    ids=["growing", "slowly growing", "jump", "hidden pole", "cusp"],
)
def test_formulas_without_a_bound_get_none(function):
    assert network_of(Lambda(function), torch.zeros(1, 2)).unsupported


def interleaved(x):
    y = torch.empty_like(x)
    y[:, ::2], y[:, 1::2] = torch.maximum(x[:, ::2], x[:, 1::2]), torch.minimum(x[:, ::2], x[:, 1::2])
    return y


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (interleaved, [1, 1, 1]),
        (lambda x: torch.cat([torch.max(*x.chunk(2, 1)), torch.min(x[:, 2:], x[:, :2])], 1), [1, 1, 1]),
        (lambda x: torch.cat([x.view(2, 2).amax(1), x.reshape(-1, 2).amin(-1)]), [1, 1, 1]),
        (lambda x: torch.cat([x[:, :2].maximum(x[:, 2:]), x[:, :2].minimum(x[:, 2:].flip(1))]), [2, 2**0.5, 1]),
    ],
    ids=["interleaved", "halves", "along an axis", "other pairs"],
)
def test_max_min_is_a_permutation_however_its_pairs_are_cut_out(function, expected):
    assert uppers(Lambda(function), torch.zeros(1, 4)) == pytest.approx(expected)
