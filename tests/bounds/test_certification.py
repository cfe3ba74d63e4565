import copy
import math

import pytest
import torch
from bounds.references import (
    DUAL,
    ORDERS,
    Lambda,
    digits,
    flips,
    jacobian,
    mlp,
    trained,
    uppers,
    with_random_statistics,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lipreg.bounds import Certificate, certify
from lipreg.models.activations import GroupSort


def with_predictions(model, *shape):
    x = torch.randn(shape)
    return x, model(x).argmax(1)


@pytest.mark.parametrize("p", ORDERS)
def test_linear_classifier_gets_its_distance_to_the_boundary(p):
    model = nn.Linear(5, 4).double()
    x, y = torch.randn(30, 5, dtype=torch.float64), torch.randint(4, (30,))
    expected = [
        max(
            0,
            min(((z[i] - z[j]) / (model.weight[i] - model.weight[j]).norm(DUAL[p])).item() for j in {*range(4)} - {i}),
        )
        for z, i in zip(model(x), y.tolist(), strict=True)
    ]
    certificate = certify(model, DataLoader(TensorDataset(x, y), batch_size=7), p)
    assert certificate.radii.tolist() == pytest.approx(expected)
    assert certificate.accuracy(0) == (model(x).argmax(1) == y).sum().item() / 30


# Each is affine, and keeps the shape (2, 3, 3).
AFFINE = [
    lambda: Lambda(lambda x: (x - 0.5) / torch.logspace(-1, 2, 18).view(2, 3, 3)),
    lambda: with_random_statistics(nn.BatchNorm2d(2)),
    lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"),
    lambda: nn.Sequential(nn.AvgPool2d(2, 1), nn.Upsample(size=3, mode="bicubic")),
    lambda: Lambda(lambda x, f: x - f(x), nn.Linear(3, 3)),
]


@settings(max_examples=6)
@given(st.lists(st.sampled_from(AFFINE), min_size=1, max_size=3), st.sampled_from([3, 40]), st.sampled_from(ORDERS))
def test_any_linear_classifier_gets_its_distance_to_the_boundary(plan, classes, p):
    model = nn.Sequential(*(make() for make in plan), mlp(18, classes)).double()
    x = torch.randn(10, 2, 3, 3, dtype=torch.float64)
    logits, rows = model(x).detach(), jacobian(model, x[:1])
    y = logits.argmax(1)
    exact = (logits.amax(1, keepdim=True) - logits) / (rows[y][:, None] - rows).norm(DUAL[p], dim=2)
    torch.testing.assert_close(certify(model, [(x, y)], p).radii, exact.nan_to_num(math.inf).amin(1))


def test_standardizing_costs_nothing_over_a_first_layer_that_has_it_built_in():
    std, plain = 10 ** torch.randn(2, 1, 3), mlp(12, 8, 3)
    built_in = copy.deepcopy(plain)
    built_in[1].weight.data /= std.expand(2, 2, 3).flatten()
    x = torch.zeros(1, 2, 2, 3)
    assert uppers(Lambda(lambda x, f: f(x / std), plain), x) == pytest.approx(uppers(built_in, x))


@pytest.mark.parametrize("p", ORDERS)
def test_radii_are_the_same_when_the_classes_are_too_many_for_a_table(p, monkeypatch):
    model = mlp(6, 5, 40)
    loader = [with_predictions(model, 30, 6) for _ in range(2)]
    expected = certify(model, loader, p).radii
    monkeypatch.setattr("lipreg.bounds.margins._MAX_ENTRIES", 0)
    monkeypatch.setattr("lipreg.bounds.certification._CHUNK", 100)
    torch.testing.assert_close(certify(model, loader, p).radii, expected)


def small_cnn():
    block = Lambda(lambda x, f: x + f(x), nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()))
    return nn.Sequential(nn.Conv2d(1, 8, 3), GroupSort(), block, nn.MaxPool2d(3, 2), nn.Flatten(), nn.Linear(32, 10))


@pytest.mark.parametrize("build", [lambda: mlp(64, 32, 10), small_cnn], ids=["mlp", "cnn"])
def test_an_attack_flips_nothing_inside_the_radius_but_does_outside(build):
    x, y = digits()
    model, x, y = trained(build(), x, y), x[:100], y[:100]
    for p, upper in zip(ORDERS, uppers(model, x[:1]), strict=True):
        radii = certify(model, [(x, y)], p).radii
        assert (radii > 0).sum() > 70
        assert torch.equal(flips(model, x, y, radii, p, steps=20), radii == 0)
        assert flips(model, x, y, 200 * radii, p, steps=20).sum() > 90
        top = model(x).topk(2).values.double()
        whole_network = (top[:, 0] - top[:, 1]) / (2 ** (1 - 1 / p) * upper)
        assert ((radii > whole_network) | (radii == 0)).all()


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize(
    "build", [lambda: mlp(6, 5, 40), lambda: nn.Sequential(mlp(6, 4), nn.Tanh())], ids=["many classes", "no dense head"]
)
def test_other_heads_lie_between_the_whole_network_bound_and_an_attack(build, p):
    model = build()
    x, y = with_predictions(model, 50, 6)
    radii, top = certify(model, [(x, y)], p).radii, model(x).topk(2).values.double()
    whole_network = (top[:, 0] - top[:, 1]) / (2 ** (1 - 1 / p) * uppers(model, x)[ORDERS.index(p)])
    assert (radii >= whole_network * (1 - 1e-9)).all()
    assert not flips(model, x, y, 0.999 * radii, p).any()


@pytest.mark.parametrize("tail", [nn.Softmax(1), nn.LogSoftmax(-1), Lambda(lambda z: z / 0.1)])
def test_a_final_softmax_or_temperature_changes_no_radius(tail):
    model = mlp(6, 8, 3)
    batch = with_predictions(model, 20, 6)
    expected = certify(model, [batch], 2).radii
    torch.testing.assert_close(certify(nn.Sequential(model, tail), [batch], 2).radii, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("tail", [nn.Identity(), Lambda(torch.squeeze)])
def test_a_single_logit_is_a_choice_between_two_classes(tail):
    layer, x = nn.Linear(3, 1), torch.randn(9, 3)
    z = layer(x).flatten().detach()
    radii = certify(nn.Sequential(layer, tail), [(x, (z > 0).float())], 2).radii
    torch.testing.assert_close(radii.float(), z.abs() / layer.weight.detach().norm())


def test_traces_once_for_each_shape_of_sample(monkeypatch):
    model = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten())
    export, shapes = torch.export.export, []
    monkeypatch.setattr(torch.export, "export", lambda m, a, **k: shapes.append(a[0].shape) or export(m, a, **k))
    batches = [
        (torch.eye(2)[:n, :, None].expand(-1, -1, size), torch.arange(n)) for n, size in [(2, 4), (1, 4), (1, 9)]
    ]
    with torch.inference_mode():
        radii = certify(model, batches, 2).radii
    assert shapes == [(1, 2, 4), (1, 2, 9)]
    assert radii.tolist() == pytest.approx([2 / math.sqrt(2)] * 3 + [3 / math.sqrt(2)])


def test_an_l2_radius_carries_over_to_the_other_norms():
    model = mlp(16, 16, 16, 16, 16, 3, activation=GroupSort)
    for layer in model[1::2]:
        nn.init.orthogonal_(layer.weight)
    batch = with_predictions(model, 20, 16)
    l1, l2, linf = (certify(model, [batch], p).radii for p in ORDERS)
    torch.testing.assert_close((l1, linf), (l2, l2 / 4))


def test_operations_with_no_batched_form_are_certified_in_silence(capfd):
    model = nn.Sequential(nn.AdaptiveMaxPool1d(2), nn.Flatten())
    assert certify(model, [(torch.tensor([[[1.0, 3, 0, 2]]] * 2), [0, 1])], "inf").radii.tolist() == pytest.approx(
        [0.5, 0]
    )
    assert not capfd.readouterr().err


def test_a_masked_class_is_no_rival_and_an_overflow_is_not_certified():
    model = Lambda(lambda x: (4 * x).masked_fill(torch.tensor([False, False, True]), -math.inf))
    x = torch.tensor([[3.0, 1, 9], [3, -1e38, 9]])
    assert certify(model, [(x, [0, 0])], "inf").radii.tolist() == pytest.approx([1, 0])


def test_a_dense_layer_may_score_each_class_in_a_row_of_its_own():
    layer, x = nn.Linear(4, 1), torch.randn(5, 3, 4)
    top = layer(x).flatten(1).detach().topk(2)
    expected = -top.values.diff().flatten() / (math.sqrt(2) * layer.weight.detach().norm())
    torch.testing.assert_close(certify(layer, [(x, top.indices[:, 0])], 2).radii.float(), expected)


def test_ties_are_not_certified():
    assert certify(nn.Identity(), [(torch.ones(1, 3), [0])], 2).accuracy(0) == 0


@pytest.mark.parametrize(
    ("model", "targets", "message"),
    [
        (nn.LayerNorm(3), [0, 1], "no bound for: layer_norm"),
        (Lambda(lambda x: x + x.sum(0)), [0, 1], "rest of its batch"),
        (Lambda(lambda x: torch.stack([x, x], 1)), [0, 1], r"one \(batch, classes\) tensor"),
        (nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()), [0, 1], "without its final sigmoid"),
        (Lambda(lambda x: x.softmax(1)[:, 1]), [0, 1], "all classes of its softmax"),
        (Lambda(lambda x: x.repeat(1, 3000)), [0, 1], "must end in a dense layer"),
        (nn.Linear(3, 3).bfloat16(), [0, 1], r"model.float\(\)"),
        (Lambda(lambda x: x.half().float()), [0, 1], "Half precision"),
        (nn.Identity(), [0, 3], "class index from 0 to 2"),
        (nn.Identity(), [0, 0.5], "class index from 0 to 2"),
        (nn.Identity(), [[1, 0, 0], [0, 1, 0]], "class index from 0 to 2"),
    ],
)
def test_what_cannot_be_certified_is_refused(model, targets, message):
    with pytest.raises(ValueError, match=message):
        certify(model, [(torch.rand(2, 3), torch.tensor(targets))], 2)


def test_bad_loaders_are_refused():
    with pytest.raises(ValueError, match="no batches"):
        certify(nn.Identity(), [], 2)
    with pytest.raises(TypeError, match="inputs, class indices"):
        certify(nn.Identity(), [torch.ones(2, 3)], 2)


def test_plot_shows_the_accuracy_at_each_radius():
    certificate = Certificate(math.inf, torch.tensor([0.5, 0, 0.25, math.inf]))
    figure = Figure()
    (line,) = certificate.plot(figure.subplots(), label="model").lines
    figure.savefig("plot.png")
    assert line.get_xydata().tolist() == [[eps, certificate.accuracy(eps)] for eps in (0, 0.25, 0.5)]
    assert certificate.accuracy(0.3) == 0.5
    with pytest.raises(ValueError, match="0 or more"):
        certificate.accuracy(-1)


def test_a_softmax_with_an_offset_is_not_read_as_probabilities():
    model = Lambda(lambda x: x.softmax(1) - torch.tensor([0.45, 0.5]))
    (radius,) = certify(model, [(torch.zeros(1, 2), torch.tensor([0]))], "inf").radii.tolist()
    assert radius > 0
    assert model(torch.tensor([[-radius, radius]])).argmax() == 0
