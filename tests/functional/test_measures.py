import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lipreg import functional, layer_norms
from lipreg.functional import complexity, weights


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


def by_numpy(model, x, y):
    matrices = [layer.weight.detach().numpy() for layer in model[::2]]
    l1, l2, linf, frobenius = (np.array([np.linalg.norm(a, p) for a in matrices]) for p in (1, 2, np.inf, "fro"))
    l1_2 = np.array([np.linalg.norm(np.abs(a).sum(1)) for a in matrices])
    h = np.array([len(a) for a in matrices])
    z = model(x).detach().numpy()
    margins = np.array([row[label] - np.delete(row, label).max() for row, label in zip(z, y.numpy(), strict=True)])
    gamma = np.percentile(margins[margins > 0], 10)
    rho = sum(p.numel() for p in model.parameters())
    return {
        "l2": (frobenius**2).sum(),
        "darc1": np.abs(z).sum(0).max() / len(z),
        "lcnn": (z**2).sum() / len(z),
        "jacobian": np.mean([torch.autograd.functional.jacobian(model, row).square().sum().item() for row in x]),
        "margin": np.percentile(margins, 10),
        "positive_margin": gamma,
        "stable_rank": (frobenius**2 / l2**2).sum(),
    } | {
        f"log10_{name}": np.log10(value)
        for name, value in {
            "product_l1": l1.prod(),
            "product_l2": l2.prod(),
            "product_linf": linf.prod(),
            "vc": rho * np.log(rho),
            "l1_inf": linf.prod() / gamma**2,
            "frobenius": (frobenius**2).prod() / gamma**2,
            "spectral_l1_2": (l2**2).prod() * (l1_2**2 / l2**2).sum() / gamma**2,
            "spectral_frobenius": (l2**2).prod() * (h * frobenius**2 / l2**2).sum() / gamma**2,
            "normalized": (h * frobenius**2).sum() / gamma**2,
        }.items()
    }


@given(widths=st.lists(st.integers(2, 10), min_size=2, max_size=4), cut=st.integers(1, 7))
def test_every_measure_equals_its_formula(widths, cut):
    torch.manual_seed(cut)
    model, x = mlp(*widths), torch.randn(8, widths[0], dtype=torch.float64)
    y = torch.cat([model(x[:4]).argmax(1), torch.randint(widths[-1], (4,))])
    totals, _ = complexity(model, [(x[:cut], y[:cut]), (x[cut:], y[cut:])])
    assert totals == pytest.approx(by_numpy(model, x, y), rel=1e-4, abs=1e-5)


def test_many_outputs_give_a_close_jacobian_term_however_the_batches_are_cut():
    model, x = mlp(5, 8, 40), torch.randn(64, 5, dtype=torch.float64)
    whole, cut = (complexity(model, [(part, None) for part in x.split(size)]).totals["jacobian"] for size in (64, 5))
    assert whole == pytest.approx(cut)
    assert whole == pytest.approx(functional.jacobian_forward(model, x, 40)[1].item(), rel=0.05)


@pytest.mark.parametrize("at_once", [1, 2**24])
def test_layer_norms_are_close_to_the_sound_ones(monkeypatch, at_once):
    monkeypatch.setattr(weights, "_AT_ONCE", at_once)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2),
        nn.Flatten(),
        nn.Linear(6 * 13 * 13, 300),
    )
    model(x := torch.randn(4, 2, 6, 6))
    norms = complexity(model, [(x, None)]).norms
    for name, p, tolerance in (("l1", 1, 1e-5), ("l2", 2, 5e-3), ("linf", "inf", 1e-5)):
        assert norms[name] == pytest.approx(layer_norms(model, p, x), rel=tolerance)
    unsized = functional.weight_norms(model)
    assert unsized.l2.tolist() == pytest.approx(list(layer_norms(model, 2).values()), rel=5e-3)
    assert unsized.width.tolist() == [4, 4, 6, 300]
    gains = model[1].weight / (model[1].running_var + 1e-5).sqrt()
    torch.testing.assert_close(unsized.frobenius[:2], torch.stack([model[0].weight.norm(), gains.norm()]))


def test_a_deep_product_does_not_overflow():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(200)))
    for layer in model:
        nn.init.constant_(layer.weight, 100.0)
    assert complexity(model).totals["log10_product_l2"] == pytest.approx(400)


def test_zero_weights_and_no_margin_give_no_nan():
    model = mlp(3, 3, 2)
    for parameter in model[2].parameters():
        nn.init.zeros_(parameter)
    totals, _ = complexity(model, [(torch.randn(4, 3).double(), torch.zeros(4).long())])
    assert not any(map(math.isnan, totals.values()))
    assert (totals["log10_product_l2"], totals["log10_frobenius"]) == (-math.inf, math.inf)


def test_one_logit_has_a_margin_too():
    logits, labels = torch.tensor([2.0, 3.0, -1.0]), torch.tensor([1.0, 0.0, 0.0])
    assert functional.margins(logits, labels).tolist() == [2, -3, 1]
    with pytest.raises(ValueError, match="one label for each of 3"):
        functional.margins(logits, labels[:2])


@pytest.mark.parametrize("targets", [torch.rand(4), torch.rand(4, 3), torch.tensor([0, 1, -100, 2]), None])
def test_targets_that_are_no_labels_give_no_margin(targets):
    totals, _ = complexity(nn.Linear(2, 3), [(torch.randn(4, 2), targets)])
    assert "jacobian" in totals
    assert not {"margin", "log10_frobenius"} & set(totals)
