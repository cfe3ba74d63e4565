"""`WorstCase` against products worked out by hand, and against weights drawn within the limits."""

import copy
import math

import pytest
import torch
from bounds.references import ORDERS, Lambda, jacobian_norm, mlp, uppers, with_random_statistics
from reference import true_norm
from torch import nn
from torch.nn import functional as F

from lipreg.bounds import WorstCase
from lipreg.bounds.layer_bounds import LayerBounds
from lipreg.feeding import Call
from lipreg.layers import Replicas, all_layers


def common(model, x, p, norm):
    worst = WorstCase(model, x, p)
    return worst.bound(dict.fromkeys(worst.weights, norm))


@pytest.mark.parametrize(("p", "pool"), [*zip(ORDERS, [4, 2, 1], strict=True)])
def test_slopes_pooling_residuals_and_repeats_count(p, pool):
    branch = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Hardswish())
    block = Lambda(lambda x, f: x + f(f(x)), branch)
    model = nn.Sequential(block, nn.MaxPool2d(3, 2), nn.Flatten(), nn.Linear(18, 2))
    worst = WorstCase(model, torch.zeros(1, 2, 7, 7), p)
    weights = [branch[0].weight, branch[1].weight, model[3].weight]
    assert list(map(id, worst.weights)) == list(map(id, weights))
    assert worst.bound(dict(zip(weights, [2, 3, 5], strict=True))) == pytest.approx((1 + 9**2) * pool * 5)


@pytest.mark.parametrize("p", ORDERS)
def test_holds_for_weights_drawn_after_the_trace(p):
    layers = nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"), nn.Conv1d(2, 2, 3), nn.Linear(5, 3)

    def forward(x, padded, plain, dense):
        hidden = dense(torch.cat([padded(x).abs(), plain(F.pad(x, (1, 1), "replicate"))], 1))
        return hidden.tanh() @ dense.weight

    model, x = Lambda(forward, *layers), torch.zeros(1, 2, 5)
    worst = WorstCase(model, x, p)
    for draw in (nn.init.ones_, nn.init.normal_, nn.init.uniform_):
        for layer, shape in zip(layers, [(2, 5), (2, 7), (5,)], strict=True):
            draw(layer.weight).data.div_(true_norm(layer, p, shape))
        assert jacobian_norm(model, x, p) <= worst.bound(dict.fromkeys(worst.weights, 1)) < 30


@pytest.mark.parametrize(("p", "expected"), [*zip(ORDERS, [5, 1, 3], strict=True)])
def test_a_transposed_use_has_the_largest_norm_that_the_limit_allows(p, expected):
    model = Lambda(lambda x, dense: F.linear(x, dense.weight.t()), nn.Linear(5, 3))
    assert common(model, torch.zeros(1, 3), p, 1) == pytest.approx(expected)


def test_unlisted_weights_count_as_they_are_at_the_call():
    model = nn.Sequential(nn.Linear(3, 3), nn.PReLU(), nn.Linear(3, 3, bias=False))
    worst = WorstCase(model, torch.zeros(1, 3), 2)
    for slope, scale in [(0.5, 1), (4, 1), (4, 7)]:
        model[1].weight.data.fill_(slope)
        model[2].weight.data = scale * torch.eye(3)
        assert worst.bound({model[0].weight: 2}) == pytest.approx(2 * max(slope, 1) * scale)


def sharing_memory():
    model = mlp(3, 3, 3)
    model[3].weight = nn.Parameter(model[1].weight.data.T)
    return model, model[1].weight, (1, 3)


def using(function, layer, shape):
    return lambda: (Lambda(function, layer), layer.weight, shape)


@pytest.mark.parametrize(
    "case",
    [
        sharing_memory,
        using(lambda x, f: f(x) * f.weight.sum(), nn.Linear(3, 3), (1, 3)),
        using(lambda x, f: F.linear(x, f.weight.square()), nn.Linear(3, 3), (1, 3)),
        using(lambda x, f: F.linear(x, f.weight.view(2, 3)), nn.Linear(2, 3), (1, 3)),
        using(lambda x, f: F.conv1d(x, f.weight), nn.Conv1d(1, 1, 2, stride=2), (1, 1, 6)),
        using(lambda x, f: F.batch_norm(x, f.running_mean, f.running_var / 9, f.weight), nn.BatchNorm1d(3), (1, 3)),
    ],
)
def test_a_weight_that_acts_in_another_way_is_refused(case):
    model, weight, shape = case()
    worst = WorstCase(model, torch.zeros(shape), 2)
    assert worst.bound({}) >= uppers(model, torch.zeros(shape))[1] * (1 - 1e-9)
    with pytest.raises(ValueError, match="weight does not limit"):
        worst.bound({weight: 1})


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.label = nn.Linear(3, 2), nn.Linear(4, 2)

    def forward(self, x, y):
        return self.image(x) + self.label(y)


def test_layers_on_a_fixed_argument_do_not_count():
    model = Critic()
    worst = WorstCase(model, (torch.zeros(1, 3), torch.zeros(1, 4)), 2)
    assert [weight is model.image.weight for weight in worst.weights] == [True]
    assert worst.bound({model.image.weight: 2, model.label.weight: 9}) == pytest.approx(2)


class Gated(nn.Module):
    def forward(self, t, x):
        return t * x


def test_a_further_input_that_sets_the_slopes_is_refused():
    with pytest.raises(ValueError, match="further input sets its slopes, in `mul`"):
        WorstCase(Gated(), Call((torch.ones(1), torch.zeros(1, 3)), {}, path=(1,)), 2)


def test_common_bound_solves_for_the_constant():
    worst = WorstCase(Lambda(lambda x, f: x + f(x), mlp(3, 3, 3, activation=nn.Sigmoid)), torch.zeros(1, 3), 2)
    assert 6 - 1e-6 < worst.common_bound(worst.weights, 10) <= 6
    with pytest.raises(ValueError, match="cannot be made 1-Lipschitz: its bound is still 1 "):
        worst.common_bound(worst.weights, 1)


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter_and_the_model_is_left_alone(context):
    model = with_random_statistics(nn.Sequential(Lambda(lambda x, f: x + f(x), mlp(4, 4)), nn.BatchNorm1d(4))).train()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with context():
        assert common(model, torch.ones(2, 4), 2, 3) == pytest.approx(12)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model[1].training
    assert torch.equal(torch.get_rng_state(), random_state)


def test_bad_models_and_norms_are_refused():
    x, layer = torch.zeros(1, 3), nn.Linear(3, 3)
    with pytest.raises(ValueError, match="because of: layer_norm"):
        WorstCase(nn.LayerNorm(3), x, 2)
    worst = WorstCase(layer, x, 2)
    with pytest.raises(ValueError, match="parameter of the model"):
        worst.bound({copy.deepcopy(layer).weight: 1})
    with pytest.raises(ValueError, match="0 or more"):
        worst.bound({layer.weight: math.nan})


def test_a_resumed_network_keeps_its_constant_on_every_shape():
    """At a layer norm b, the constant is 8 + b for one position, and 4 + 2 b for four."""
    model = Lambda(lambda x, dense: 8 * x.mean(1) + dense(x.sum(1)), nn.Linear(3, 3))
    layers, replicas = all_layers(model), Replicas()
    bounds = LayerBounds(model, layers, True, 20, 2)
    bounds.load_state_dict({"Lambda": [[(1, 3)], [(4, 3)]]})
    bounds.watch(lambda _: bounds.update(replicas), replicas)
    model(torch.zeros(2, 1, 3))
    assert list(bounds.bounds.values()) == pytest.approx([8])


def test_a_tied_weight_is_limited_only_as_the_chosen_layer_applies_it():
    head, embedding = nn.Linear(5, 3), nn.Embedding(3, 5)
    embedding.weight = head.weight
    model = Lambda(lambda x, head, embedding: x @ embedding.weight, head, embedding)
    bounds = LayerBounds(model, [layer for layer in all_layers(model) if head in layer.users], True, 1, 1)
    bounds.watch(lambda _: bounds.update(Replicas()), Replicas())
    model(x := torch.zeros(2, 3))
    (norm,) = bounds.bounds.values()
    head.weight.data.zero_()[0] = norm
    assert jacobian_norm(model, x, 1) == pytest.approx(1)
