import numpy as np
import pandas as pd
import pytest
import torch

from lipreg import NoisyDataModule
from lipreg.models import MLP
from lipreg.study import penalty
from lipreg.study.scores import FURTHER_SCORES, Scoring

SCORING = Scoring("accuracy", FURTHER_SCORES["accuracy"], test_noise=0.5, attack_radius=0.3)


@pytest.fixture(scope="module")
def data():
    """Two numbers on scales far apart, then a category as two 0/1 features."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"a": random.normal(size=4000), "b": 3 * random.normal(size=4000)})
    table = table.assign(
        city=random.choice(["Graz", "Lyon"], 4000), y=np.where(table["a"] + table["b"] > 0, "up", "down")
    )
    return NoisyDataModule(table, target="y", standardize=False, test_split=0.5).variant(noise=0.0, seed=0)


def linear(weights, temperature=1.0):
    """Its second logit is the weighted sum, and its first is 0."""
    model = MLP((4,), 2, hidden=(), temperature=temperature).eval()
    layer = model.network[-1]
    layer.weight.data, layer.bias.data = torch.tensor([[0.0] * 4, weights]), torch.zeros(2)
    return model


def test_the_scores_of_a_linear_model_are_those_of_its_formulas(data):
    w = torch.tensor([1.0, 0.5, 2.0, -1.0])
    scores = SCORING.measure(linear(w.tolist(), temperature=2.0), data, data.val.y)
    (x, y), deviations = data.test[:], data.train.x[:, :2].std(0, correction=0)
    margins = (2 * y - 1) * (x @ w)

    radius = 0.3 * deviations.norm()  # only the numbers move, so only their weights count
    robust = (margins[:500] > radius * w[:2].norm()).double().mean().item()
    assert scores["test_attacked_accuracy"] == pytest.approx(robust, abs=0.005)
    expected = torch.special.ndtr(margins / (0.5 * deviations * w[:2]).norm()).mean().item()
    assert scores["test_noisy_accuracy"] == pytest.approx(expected, abs=0.015)
    confidence = (margins.abs() / 2).sigmoid()
    gaps = torch.zeros(15).index_add(0, (15 * confidence).long().clamp(max=14), confidence - (margins > 0).float())
    assert scores["test_calibration_error"] == pytest.approx(gaps.abs().sum().item() / len(x), abs=1e-4)


def test_a_model_that_reads_only_a_category_loses_nothing(data):
    model, (x, y) = linear([0.0, 0.0, 0.01, -0.01]), data.test[:]
    right = (model(x).argmax(1) == y).double()
    scores = SCORING.measure(model, data, data.val.y)
    assert scores["test_noisy_accuracy"] == pytest.approx(right.mean().item())
    assert scores["test_attacked_accuracy"] == pytest.approx(right[:500].mean().item())


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize(("select", "best"), [("attacked_accuracy", max), ("calibration_error", min), ("loss", min)])
def test_validation_chooses_on_the_selected_score(tiny, select, best):
    results = tiny(methods=[penalty("jacobian", 1e-3, 0.3, 30.0)], seeds=1, select=select).run(workers=1)
    runs, column = results.runs.query("method == 'Jacobian'"), f"val_{select}"
    assert runs[column].nunique() == 3
    assert runs.loc[runs["selected"], column].item() == best(runs[column])
    assert results.model["run"] in set(results.runs.loc[results.runs[column] == best(results.runs[column]), "run"])
    assert "test_noisy_accuracy" not in runs
