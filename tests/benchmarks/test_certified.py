import re

import pytest
import torch
from torch import nn

from benchmarks import certified
from lipreg import lipschitz_bound

torchlip = pytest.importorskip("deel.torchlip")


def test_both_contenders_learn_and_are_reported(monkeypatch, capsys):
    monkeypatch.setattr(certified, "HIDDEN", (16,))
    diverging, learning = certified.Setting("adam", 1e38, 0.25), certified.Setting("sgd", 0.3, 0.25)
    monkeypatch.setattr(certified, "GRID", [diverging, learning])
    monkeypatch.setitem(certified.TASKS, "digits", certified.Task(0.25, epochs=3, batch_size=128))
    certified.main(["--data", "digits", "--seeds", "1"])
    report = capsys.readouterr().out
    for name in ("lipreg", "deel-torchlip"):
        assert f"{name} chose Setting(optimizer='sgd'" in report
        accuracy, robust = map(float, re.search(rf"{name} +accuracy (\S+)%  certified (\S+)%", report).groups())
        assert 20 < robust < accuracy


def test_certificates_are_as_tight_for_torchlips_layers():
    model = nn.Sequential(torchlip.SpectralLinear(8, 8), torchlip.GroupSort2(), torchlip.SpectralLinear(8, 2))
    x = torch.randn(2, 8)
    model(x)  # its layers orthogonalize their weights in training mode only
    assert lipschitz_bound(model, x, 2).upper == pytest.approx(1, abs=1e-3)
