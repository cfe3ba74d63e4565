"""`attack` against the distance to a linear boundary, the certificate, and a plain fixed-radius attack."""

import copy
import math

import pytest
import torch
from bounds.references import DUAL, ORDERS, Lambda, digits, flips, mlp, trained, with_random_statistics
from matplotlib.figure import Figure
from torch import nn

from lipreg.bounds import Attack, Certificate, attack, certify


def distances(layer, x, y, p, features=True):
    """From each sample to the nearest boundary of a dense layer."""
    logits, rows = copy.deepcopy(layer).double()(x.double()), layer.weight.double() * features
    radii = (logits.gather(1, y[:, None]) - logits) / (rows[y][:, None] - rows).norm(DUAL[p], dim=2)
    return radii.nan_to_num(math.inf).amin(1).clamp(min=0).detach()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4 * expected.max().item())


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_agrees_with_the_certificate_on_a_linear_classifier(p, scale):
    model, x = nn.Linear(12, 30), torch.randn(40, 12)
    for weight in model.parameters():
        weight.data *= scale
    y = model(x).argmax(1).index_fill(0, torch.arange(5), 0)
    loader = [(x[:33], y[:33]), (x[33:], y[33:])]
    found, certified = attack(model, loader, p, steps=30, rivals=1).radii, certify(model, loader, p).radii
    assert (found >= certified).all()
    assert_close(found, certified)
    assert_close(found, distances(model, x, y, p))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    x, y = digits()
    return trained(mlp(64, 32, 32, 10), x, y), x[:40], y[:40]


@pytest.mark.parametrize("p", ORDERS)
def test_points_are_wrong_outside_the_certificate_and_hard_to_beat(network, p):
    model, x, y = network
    result = attack(model, [(x, y)], p, steps=30)
    points = torch.stack(result.points)
    assert all(model(point[None]).argmax() != label for point, label in zip(points, y, strict=True))
    torch.testing.assert_close(result.radii, (points.double() - x).flatten(1).norm(p, dim=1))
    assert (result.radii >= certify(model, [(x, y)], p).radii).all()
    assert torch.equal(flips(model, x, y, 0.97 * result.radii, p), result.radii == 0)


@pytest.mark.parametrize("p", ORDERS)
def test_only_the_chosen_features_move(p):
    model, x, features = nn.Linear(6, 3), torch.randn(9, 6), torch.arange(6) % 2 == 0
    y = model(x).argmax(1)
    result = attack(model, [(x, y)], p, steps=20, features=features)
    assert torch.equal(torch.stack(result.points)[:, ~features], x[:, ~features])
    assert_close(result.radii, distances(model, x, y, p, features))
    assert attack(model, [(x, y)], p, steps=2, features=torch.zeros(6, dtype=torch.bool)).accuracy(1e9) == 1


@pytest.mark.parametrize("tail", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_final_softmax_changes_no_radius(tail):
    layer, x = nn.Linear(4, 3), 20 * torch.randn(9, 4)
    y = layer(x).argmax(1)
    assert_close(attack(nn.Sequential(layer, tail), [(x, y)], 2, steps=20).radii, distances(layer, x, y, 2))


def test_a_class_masked_with_a_huge_number_changes_no_radius():
    layer, x = nn.Linear(4, 2), torch.randn(9, 4)
    model, y = nn.Sequential(layer, nn.ConstantPad1d((0, 1), -1e9)), layer(x).argmax(1)
    assert_close(attack(model, [(x, y)], 2, steps=20).radii, distances(layer, x, y, 2))


def test_a_single_logit_and_a_flat_start():
    model = Lambda(lambda x: 1 - (x.abs().sum(1) - 3).relu())
    assert attack(model, [(torch.zeros(1, 2), torch.ones(1))], 1).radii.item() == pytest.approx(4, rel=1e-3)


def test_a_model_with_no_bound_is_attacked_in_inference_mode_and_left_alone():
    layers = nn.ReLU(inplace=True), nn.Linear(4, 8), nn.LayerNorm(8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)
    model, x = with_random_statistics(nn.Sequential(*layers)), torch.randn(6, 4)
    y = model(x.clone()).argmax(1)
    expected = attack(model.train(), [(x, y)], 2, steps=10).radii
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        batch = x.clone(), y.clone()
        assert torch.equal(attack(model, [batch], 2, steps=10).radii, expected)
        assert torch.equal(attack(copy.deepcopy(model), [batch], 2, steps=10).radii, expected)
    assert expected.min() > 0
    assert torch.equal(batch[0], x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Lambda(torch.detach), {}, "no gradient"),
        (nn.Sequential(nn.Linear(3, 1), nn.Sigmoid(), nn.Flatten(0)), {}, "without its final sigmoid"),
        (Lambda(lambda x: x.softmax(1)[:, 1:2]), {}, "all classes of its softmax"),
        (nn.BatchNorm1d(3, eps=1, track_running_stats=False), {}, "rest of its batch"),
        (Lambda(lambda x: x + torch.randn_like(x)), {}, "is random"),
        (nn.Identity(), {"features": torch.ones(3)}, "boolean mask"),
        (nn.Identity(), {"features": torch.ones(2, 3, dtype=torch.bool)}, r"samples of shape \(3,\)"),
        (nn.Identity(), {"steps": 0}, "steps must be"),
    ],
)
def test_what_cannot_be_attacked_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        attack(model, [(torch.rand(2, 3), torch.tensor([0, 1]))], 2, **options)


def test_certificate_and_attack_plot_as_one_band():
    certificate, found = Certificate(2, torch.tensor([0.5, 1])), Attack(2, torch.tensor([2, math.inf]), [])
    ax = certificate.plot(Figure().subplots(), band=found)
    for line, result in zip(ax.lines, [certificate, found], strict=True):
        assert line.get_xydata().tolist() == [[eps, result.accuracy(eps)] for eps in (0, 0.5, 1, 2)]
    (band,) = ax.collections[0].get_paths()
    assert band.contains_points([(0.75, 0.75), (1.5, 0.1), (0.75, 0.25)]).tolist() == [True, True, False]
    with pytest.raises(ValueError, match="same norm and samples"):
        certificate.plot(band=Attack(1, found.radii, []))
