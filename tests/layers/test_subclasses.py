"""Layers whose own forward pads the input or transforms the weight."""

import copy

import pytest
import torch
from reference import ORDERS, true_norm
from timm.layers import Conv2dSame, ScaledStdConv2d, StdConv2d
from torch import nn
from torch.nn import functional as F
from training import assert_identical

from lipreg import layer_norms, operator_norm
from lipreg.constraints import normalize_spectrum, project_after_step
from lipreg.functional import weight_norms


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (4, 0)))


class Equalized(nn.Linear):
    def forward(self, x):
        self.bias.data += 1  # a side effect, which measuring must not have
        return F.linear(x, weight=3 * self.weight, bias=None)


class Gated(nn.Linear):
    def forward(self, x, gate):
        return super().forward(x) * gate


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Conv2dSame(2, 2, 3, stride=2), (2, 4, 4)),
        (lambda: Conv2dSame(2, 2, 5), (2, 2, 2)),
        (lambda: Causal(2, 2, 3, dilation=2), (2, 6)),
    ],
)
def test_a_convolution_that_pads_its_own_input(make, shape):
    layer, x = make(), torch.zeros(1, *shape)
    layer.weight.data.fill_(1)
    assert operator_norm(layer, 2, shape) >= layer_norms(layer, 2, x)[""] >= true_norm(layer, 2, shape)
    project_after_step(layer, torch.optim.SGD(layer.parameters()), 4, 2, example_input=x).remove()
    assert true_norm(layer, 2, shape) <= 4.04


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: StdConv2d(2, 2, 3), (2, 5, 5)),
        (lambda: ScaledStdConv2d(2, 2, 3), (2, 5, 5)),
        (lambda: Equalized(3, 2), (3,)),
    ],
)
def test_a_transformed_weight_is_measured_as_applied_and_not_constrained(make, shape):
    layer = make()
    before = copy.deepcopy(layer)
    for p in ORDERS:
        assert operator_norm(layer, p, shape).item() == pytest.approx(true_norm(layer, p, shape), rel=1e-5)
    assert layer_norms(layer, 1)[""] == pytest.approx(true_norm(layer, 1, shape), rel=1e-5)
    assert weight_norms(layer).l1.item() == pytest.approx(true_norm(layer, 1, shape), rel=1e-5)
    model = nn.Sequential(layer, nn.Linear(2, 2))
    with pytest.warns(UserWarning, match=r"0 \(its forward transforms its weight\)"):
        assert list(normalize_spectrum(model, torch.optim.SGD(model.parameters())).bounds) == ["1"]
    assert_identical(layer, before)


def test_a_forward_that_cannot_be_tried_is_taken_to_use_the_stored_weight():
    layer = Gated(3, 2)
    assert operator_norm(layer, 1).item() == pytest.approx(torch.linalg.matrix_norm(layer.weight, 1).item())
