import re
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from benchmarks.certified import __main__ as benchmark
from benchmarks.certified.results import Results
from benchmarks.certified.rows import ROWS, Row
from benchmarks.certified.training import CONTENDERS, Run, Score, Setting
from lipreg import lipschitz_bound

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


def test_the_yaml_file_has_a_setting_of_the_first_row():
    config = yaml.safe_load((Path(__file__).parents[2] / "configs/mnist-certified.yaml").read_text())
    row, model = ROWS["mnist-1min"], config["model"]["init_args"]
    assert (model["optimizer"], model["lr"], model["radius"] / 2, model["temperature"] / 2) in row.grid
    assert (config["certify"] / 2, tuple(model["hidden"])) == (row.radius, row.hidden)
    assert (config["trainer"]["max_epochs"], config["data"]["batch_size"]) == (row.epochs, row.batch_size)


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
