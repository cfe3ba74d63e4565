"""A small model, data and loops for testing what happens during training."""

import lightning as L
import torch
from reference import true_norm
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

SHAPES = {"0": (1, 6, 6), "1": (3, 6, 6), "3": (3, 6, 6), "6": (36,)}


def small_cnn():
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh()]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(36, 3))


def true_norms(cnn, p, names=SHAPES):
    """From the explicit matrices of a copy, so that no hook of the model sees it."""
    copy = small_cnn_like(cnn.state_dict())
    return {name: true_norm(copy[int(name)], p, SHAPES[name]) for name in names}


def small_cnn_like(state, prefix=""):
    with torch.random.fork_rng(devices=[]):
        cnn = small_cnn().double()
    cnn.load_state_dict({key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)})
    return cnn


def dataset(rows=56):
    x = torch.randn(rows, 1, 6, 6, generator=torch.Generator().manual_seed(1))
    return TensorDataset(x, x[:, 0, 2:4, :3].sum(1).argmax(1))


def loader(rows=56):
    return DataLoader(dataset(rows), batch_size=8)


def loss_of(model, batch):
    x, y = batch
    return F.cross_entropy(model(x.to(next(model.parameters()))), y)


def train(model, optimizer, epochs=1, after_step=lambda: None):
    for _ in range(epochs):
        for batch in loader():
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            after_step()


def trainer(*callbacks, package=L, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    checkpoints = any("Checkpoint" in type(callback).__name__ for callback in callbacks)
    defaults = {"accelerator": "cpu", "max_epochs": 2, "enable_checkpointing": checkpoints, **quiet}
    return package.Trainer(callbacks=list(callbacks), **defaults | options)


class Steps:
    """The steps of a user's LightningModule, for either Lightning package."""

    lr = 0.05

    def __init__(self, network=None):
        super().__init__()
        self.net = network or small_cnn()

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        x, y = batch
        logits, penalty = self.penalized_forward(x) if hasattr(self, "penalized_forward") else (self(x), 0)
        return F.cross_entropy(logits, y) + penalty

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", F.cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Plain(Steps, L.LightningModule):
    pass


def assert_identical(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)
