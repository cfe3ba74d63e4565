import torch
from torch import nn

from benchmarks import tightness
from lipreg import NoisyDataModule
from lipreg.models import WideResNet
from lipreg.models.wide_resnet import ResidualBlock


def test_product_adds_across_a_residual_connection():
    model = nn.Sequential(ResidualBlock(2, 2, 1, 0.0, False), ResidualBlock(2, 4, 2, 0.0, False))
    norms = {module: 3.0 for module in model.modules() if isinstance(module, nn.Conv2d)}
    assert tightness.product_of_norms(model, norms) == (9 + 1) * (9 + 3)


def test_rows_hold_ordered_bounds(capsys):
    data = NoisyDataModule((torch.randn(40, 1, 4, 4), torch.arange(40) % 2))
    data.setup()
    model = WideResNet((1, 4, 4), 2, depth=10, width=1).network
    tightness.train(model, data, steps=2)
    tightness.report("WRN", model, data)
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()]
    assert len(rows) == 3
    assert all(0 < float(row[7]) < float(row[5]) < float(row[4]) for row in rows)
