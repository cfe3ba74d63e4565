import inspect
import re
from pathlib import Path

import pytest
import torch
import yaml
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.certified import __main__ as benchmark
from benchmarks.certified.results import Results
from benchmarks.certified.rows import ROWS, Row
from benchmarks.certified.training import CONTENDERS, Run, Score, Setting, train
from lipreg import NoisyDataModule, lipschitz_bound
from lipreg.models import PatchCNN

torchlip = pytest.importorskip("deel.torchlip")

DIVERGING, LEARNING = Setting("sgd", 1e38, 0.4, 0.1), Setting("muon", 0.05, 0.4, 0.1)
SMALL = Row("digits", 0.25, 0.99, 1, (16,), 3, (DIVERGING, LEARNING), batch_size=128)


def test_both_contenders_learn_and_a_second_call_trains_nothing(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(ROWS, "small", SMALL)
    arguments = ["--rows", "small", "--seeds", "1", "--out", str(tmp_path)]
    benchmark.main(arguments)
    report = capsys.readouterr().out
    for name in ("lipreg", "deel-torchlip"):
        assert f"{name} chose {LEARNING}" in report
        accuracy, robust = map(float, re.search(rf"{name} +accuracy (\S+)%  certified (\S+)%", report).groups())
        assert 20 < robust < accuracy
    assert "(target: at least 99.0%) MISSED" in report
    assert (tmp_path / "certified-time.png").stat().st_size

    monkeypatch.setattr(benchmark, "train", None)
    benchmark.main(arguments)
    assert capsys.readouterr().out == report


@pytest.mark.parametrize("contender", CONTENDERS)
def test_cross_entropy_learns_under_autocast(contender):
    run = Run(contender, "digits", 0.25, (16,), 3, 128, LEARNING._replace(radius=0, temperature=0.3), 0, bfloat16=True)
    score = benchmark.trainer("unused")(run)
    assert 0.2 < score.certified < score.accuracy


@pytest.mark.parametrize(("name", "row"), [("mnist", ROWS["mnist-1min"]), ("cifar10", ROWS["cifar10"])])
def test_each_yaml_file_has_a_setting_of_its_row(name, row):
    config = yaml.safe_load((Path(__file__).parents[2] / f"configs/{name}-certified.yaml").read_text())
    model = config["model"]["init_args"]
    assert (model["optimizer"], model["lr"], model["radius"] / 2, model["temperature"] / 2) in row.grid
    assert config["certify"] / 2 == pytest.approx(row.radius, rel=1e-3)
    defaults = inspect.signature(PatchCNN).parameters
    assert tuple(model.get("hidden", defaults["stages"].default + defaults["hidden"].default)) == row.hidden
    assert (config["trainer"]["max_epochs"], config["data"]["batch_size"]) == (row.epochs, row.batch_size)


@pytest.mark.parametrize("contender", CONTENDERS)
def test_the_convolutional_network_learns(contender):
    images, labels = load_digits(return_X_y=True)
    data = NoisyDataModule(((15 * images).astype("uint8").reshape(-1, 8, 8), labels)).variant(noise=0.0, seed=0)
    score = train(Run(contender, "digits", 0.25, ((2, 4, 0), (2, 16, 0), 16), 3, 128, LEARNING, 0, False), data)
    assert 0.2 < score.certified < score.accuracy


def test_the_choice_reads_validation_only():
    def score(run):
        return Score(0.6, 0.1, 0.1, 1.0) if run.setting == LEARNING else Score(0.5, 0.9, 0.9, 1.0)

    assert benchmark.measure(SMALL, ["lipreg"], 3, score)["lipreg"].setting == LEARNING


@pytest.mark.parametrize("text", ["[]", '{"version": 2, "scores": {}}'])
def test_another_file_is_not_taken_for_results(text, tmp_path):
    (path := tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match="not a results file"):
        Results(path)


def test_certificates_are_as_tight_for_torchlips_layers():
    model = nn.Sequential(torchlip.SpectralLinear(8, 8), torchlip.GroupSort2(), torchlip.SpectralLinear(8, 2))
    x = torch.randn(2, 8)
    model(x)  # its layers orthogonalize their weights in training mode only
    assert lipschitz_bound(model, x, 2).upper == pytest.approx(1, abs=1e-3)
