"""The callback against Gouk's Algorithm 1, written out by hand."""

import math

import pytest
import torch
from torch import nn
from training import Plain, loader, loss_of, small_cnn, trainer

from lipreg import LipschitzProjection

BOUND = 1.5
pytestmark = pytest.mark.filterwarnings("ignore:The first projection")


@torch.no_grad()
def project(model, p):
    for layer in model:
        if isinstance(layer, nn.BatchNorm2d):
            norm = (layer.weight.abs() / (layer.running_var + layer.eps).sqrt()).max()
        elif isinstance(layer, nn.Conv2d | nn.Linear):
            filters = layer.weight.abs().reshape(*layer.weight.shape[:2], -1).sum(2)
            norm = torch.linalg.matrix_norm(filters, p)
        else:
            continue
        layer.weight /= max(1, norm / BOUND)


def by_hand(p, accumulate):
    model = small_cnn().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
    project(model, p)
    for _ in range(2):
        for number, batch in enumerate(loader(), 1):
            (loss_of(model, batch) / accumulate).backward()
            if number % accumulate == 0 or number == 7:
                optimizer.step()
                project(model, p)
                optimizer.zero_grad()
    return model


class Automatic(Plain):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)


class Manual(Automatic):
    def __init__(self, accumulate):
        super().__init__()
        self.automatic_optimization, self.accumulate = False, accumulate

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) / self.accumulate)
        if (batch_idx + 1) % self.accumulate == 0 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("p", [1, math.inf])
def test_training_equals_step_then_project(p, accumulate, manual):
    model, callback = Manual(accumulate) if manual else Automatic(), LipschitzProjection(BOUND, p)
    options = {"precision": "64-true", "accumulate_grad_batches": 1 if manual else accumulate}
    trainer(callback, **options).fit(model, loader(), loader())
    torch.testing.assert_close(model.net.state_dict(), by_hand(p, accumulate).state_dict(), rtol=0, atol=1e-12)
    assert callback.state_dict()["steps"] == 2 * math.ceil(7 / accumulate)
    assert callback.bounds == {f"net.{index}": BOUND for index in "0136"}


def test_arguments_are_checked_by_the_constructor():
    with pytest.raises(ValueError, match="bound must be a positive number"):
        LipschitzProjection(-1, 2)
