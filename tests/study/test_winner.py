import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from lipreg.cli import main
from lipreg.prediction import MODEL_FILE, predict
from lipreg.study import Study, dropout, early_stopping, penalty, projection

pytestmark = pytest.mark.usefixtures("no_page")

NETWORKS = """
from torch import nn

def build(input_shape, num_classes, width=3):
    return nn.Sequential(nn.LazyLinear(width), nn.Tanh(), nn.Linear(width, num_classes))
"""


@pytest.fixture
def on_file(tiny):
    """Makes the tiny study on a file, which its YAML file can name."""
    x, y = tiny().source
    np.savez("data.npz", x=x, y=y)
    return lambda **settings: tiny(source="data.npz", **settings)


def test_the_model_is_the_best_on_validation_and_has_its_runs_score(tiny):
    study = tiny(methods=[dropout(0.1, 0.6), penalty("l2", 0.01)], noise=[0.0, 3.0], data_args={"standardize": False})
    results = study.run(workers=1)
    chosen = results.runs.query("selected")
    noise, method = chosen.groupby(["noise", "method"], sort=False)["val_accuracy"].mean().idxmax()
    (run,) = results.chosen(method, noise).query("seed == 0").itertuples()
    assert (results.model["run"], results.model["epoch"]) == (run.run, run.epoch)

    x, y = study._recipe().data.variant(noise=0.0, seed=0).test[:]
    probabilities = torch.tensor(predict(results.path, x.numpy()).filter(like="probability").to_numpy())
    assert nn.functional.nll_loss(probabilities.log(), y).item() == pytest.approx(run.test_loss, rel=1e-4)
    assert len(list(results.path.glob("weights/*"))) == len(chosen.query("seed == 0"))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (dropout(0.3) + projection("inf", fractions=[0.5]), {}),
        (
            penalty("jacobian", 0.1) + early_stopping(),
            {"model": "networks:build", "model_args": {"width": 5, "lr": 0.3}},
        ),
        (
            dropout(0.1) + early_stopping(),
            {"model_args": {"hidden": [32], "lr": 0.1, "schedule": "cosine"}, "epochs": 12},
        ),
    ],
    ids=["fractions", "own network", "stopped within a schedule"],
)
def test_the_printed_command_trains_the_same_model_again(on_file, method, settings, monkeypatch):
    Path("networks.py").write_text(NETWORKS)
    monkeypatch.setattr("sys.path", sys.path[:])
    monkeypatch.setattr("lipreg.study.tables.Tables._rank", lambda _, runs: -runs["method"].str.count(r"\+"))
    results = on_file(methods=[method], seeds=1, **settings).run("my study", workers=1)
    assert results.model["method"] == method.name
    assert ("StopAfter" in (results.path / "model.yaml").read_text()) == ("epochs" in settings)

    assert main(shlex.split(results.model_commands()["Train again"])[1:]) == 0
    (checkpoint,) = Path("runs").rglob("*.ckpt")
    again = torch.load(checkpoint, weights_only=True)["state_dict"]
    kept = load_file(results.path / "weights" / f"{results.trials[-1][0].weights_name}.safetensors")
    torch.testing.assert_close(again, kept)


def test_a_function_is_compared_and_predicts_without_its_code(tiny):
    shared = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 2))
    before = shared[0].weight.clone()
    study = tiny(model=lambda shape, classes: shared, model_args={"lr": 0.03}, methods=[penalty("l2", 0.1)], seeds=1)
    results = study.run("out", workers=1)
    assert set(results.runs["status"]) == {"finished"}
    assert torch.equal(shared[0].weight, before)
    assert set(predict("out", study.source[0])["prediction"]) == {0, 1}

    shared[1] = nn.Tanh()
    with pytest.raises(FileExistsError, match="other model"):
        study.run("out")


def test_dropout_is_a_default_only_for_a_network_that_takes_it():
    def names(model):
        return {method.name for method in Study("digits", model=model).methods}

    assert names(lambda shape, classes, dropout=0.0: None) - names(lambda shape, classes: None) == {"Dropout"}


def test_a_study_that_keeps_no_model_says_so(tiny):
    results = tiny(methods=[], seeds=1, keep_model=False).run(workers=1)
    assert "holds no model" in str(results)
    assert not list(results.path.rglob("*.safetensors"))
    with pytest.raises((ValueError, OSError), match="no model"):
        predict(results.path, np.zeros((1, 6)))


def test_renamed_classes_reach_the_model_of_a_finished_study(tiny):
    x, y = tiny().source
    for names in (["a", "b"], ["no", "yes"]):
        tiny(source=(x, np.array(names)[y]), methods=[], seeds=1).run("out", workers=1)
    assert set(predict("out", x)["prediction"]) == {"no", "yes"}


def test_a_lost_model_is_made_again_and_damaged_weights_are_named(tiny):
    study = tiny(methods=[], seeds=1)
    model = study.run("out", workers=1).path / MODEL_FILE
    first = predict("out", study.source[0])
    model.unlink()
    study.run("out", workers=1)
    pd.testing.assert_frame_equal(predict("out", study.source[0]), first)
    model.unlink()
    for file in Path("out/weights").iterdir():
        file.write_bytes(b"damaged")
    with pytest.raises(ValueError, match=r"seed0-\w+\.safetensors is damaged"):
        study.run("out", workers=1)


def test_a_winner_without_weights_is_trained_again_and_an_outdated_model_is_called_so(tiny, monkeypatch):
    monkeypatch.setattr("lipreg.study.tables.Tables._rank", lambda _, runs: -runs["method"].str.count("Projection"))
    tiny(methods=[], seeds=1).run("out", workers=1)
    later = tiny(seeds=1, keep_model=False).run("out", workers=1)
    assert "before the latest runs were added" in later.model_note()

    results = tiny(seeds=1).run("out", workers=1)
    pd.testing.assert_frame_equal(results.runs, later.runs)
    assert results.model_note() == "The model that validation chose: Projection l-inf at 0.5x, from seed 0."
    x = tiny().source[0]
    pd.testing.assert_frame_equal(predict("out", x), predict(tiny(seeds=1).run("direct", workers=1).path, x))
