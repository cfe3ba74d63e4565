"""A small model, data and a recording logger for the tests of the monitor."""

from collections import defaultdict

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lipreg import ComplexityMonitor
from lipreg.functional import complexity

X = torch.randn(24, 2, 4, generator=torch.Generator().manual_seed(1))
Y = X[:, 0, :3].argmax(1)


class Steps:
    """Has no `forward`, as many a user's module."""

    def __init__(self, *middle, lr=0.1):
        super().__init__()
        self.save_hyperparameters({"lr": lr, "schedule": {"milestones": [1, 2]}})
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv1d(2, 3, 2), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(9, 3))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class Model(Steps, L.LightningModule):
    pass


class OtherPackage(Steps, pytorch_lightning.LightningModule):
    pass


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        self.series = defaultdict(list)

    def log_metrics(self, metrics, step):
        for tag, value in metrics.items():
            self.series[tag].append((step, value))

    def log_hyperparams(self, params):
        pass

    def steps(self, tag):
        return [step for step, _ in self.series[tag]]

    def last(self, stage=""):
        values = {
            tag.removeprefix(stage): points[-1][1] for tag, points in self.series.items() if tag.startswith(stage)
        }
        return {tag: value for tag, value in values.items() if tag.startswith(("compl", "operator"))}


def loader(batch_size=8, **options):
    return DataLoader(TensorDataset(X, Y), batch_size, **options)


def trainer(*callbacks, package=L, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "max_epochs": 2, "logger": Recorder(), "callbacks": list(callbacks)}
    return package.Trainer(**defaults | quiet | options)


def fit(model, monitor=None, data=None, validation=None, **options):
    runner = trainer(monitor or ComplexityMonitor(), **options)
    runner.fit(model, loader() if data is None else data, validation)
    return runner.logger


def expected(model, rows=slice(None), **options):
    totals, norms = complexity(model, [(X[rows], Y[rows])] if rows else [], module=model.net, **options)
    tags = {f"complexity/{name}": value for name, value in totals.items()}
    tags |= {f"operator_norm_{norm}/{name}": value for norm in norms for name, value in norms[norm].items()}
    return pytest.approx(tags, rel=1e-4, abs=1e-5)
