"""One training run. The contenders differ only in their hidden layers and in what keeps those orthogonal."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain, islice, repeat
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrize
from torch.optim import Optimizer

from lipreg import NoisyDataModule, certify
from lipreg.constraints import project_after_step
from lipreg.functional import margin_loss
from lipreg.models import MLP, GroupSort, PatchCNN
from lipreg.models.optimizers import OptimizerName, build_optimizer

PIXEL_RANGE = 2  # the data's pixels run from -1 to 1, and published radii are for pixels from 0 to 1

Hidden = tuple[int | tuple[int, int, int], ...]  # the stages of a `PatchCNN`, if any, and then the dense layers' widths


class Setting(NamedTuple):
    """What is chosen on validation. The loss's radius and temperature are for pixels from 0 to 1.

    Radius 0 stands for cross entropy. That loss would let a free head grow, so the head is then orthogonal too.
    """

    optimizer: OptimizerName
    lr: float
    radius: float
    temperature: float


class Run(NamedTuple):
    """Everything that decides a score."""

    contender: str
    source: str
    radius: float
    hidden: Hidden
    epochs: float
    batch_size: int
    setting: Setting
    seed: int
    bfloat16: bool


class Score(NamedTuple):
    validation: float  # certified accuracy, the only figure that a choice may read
    accuracy: float  # on the test set
    certified: float  # on the test set
    seconds: float


class Contender(NamedTuple):
    convert: Callable[[nn.Module], nn.Module]
    constrain: Callable[[nn.Module, Optimizer], AbstractContextManager[object]]


def as_torchlip(layer: nn.Module) -> nn.Module:
    from deel import torchlip

    if isinstance(layer, nn.Linear):
        return torchlip.SpectralLinear(layer.in_features, layer.out_features)
    if isinstance(layer, nn.Conv2d):
        return torchlip.SpectralConv2d(layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride)
    return torchlip.GroupSort2() if isinstance(layer, GroupSort) else layer


CONTENDERS = {
    "lipreg": Contender(
        lambda layer: layer,
        lambda model, optimizer: project_after_step(model, optimizer, 1.0, p=2, method="orthogonal"),
    ),
    "deel-torchlip": Contender(as_torchlip, lambda *_: nullcontext()),
}


def _forward(model: nn.Module, x: Tensor, bfloat16: bool) -> Tensor:
    """The logits. Both contenders orthogonalize in float32, so torchlip's weights are computed before the autocast."""
    with parametrize.cached():
        for layer in filter(parametrize.is_parametrized, model.modules()):
            _ = layer.weight
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return model(x)


def _network(run: Run, data: NoisyDataModule) -> tuple[nn.Module, nn.Module, nn.Module]:
    """The contender's model, the part of it to constrain, and its head."""
    convert, widths = CONTENDERS[run.contender].convert, [each for each in run.hidden if isinstance(each, int)]
    model: MLP | PatchCNN
    if stages := [each for each in run.hidden if not isinstance(each, int)]:
        model = PatchCNN(data.input_shape, data.num_classes, stages, widths)
        *layers, head = *model.get_submodule("network.body").children(), model.get_submodule("network.head")
    else:
        model = MLP(data.input_shape, data.num_classes, widths, activation="groupsort", center=True)
        *layers, head = model.network.children()
    body, head = nn.Sequential(*map(convert, layers)), head if run.setting.radius else convert(head)
    model.network = nn.Sequential(body, head)
    return model, body if run.setting.radius else model, head


def train(run: Run, data: NoisyDataModule) -> Score:
    """Train one network and score it. One that diverges scores 0."""
    torch.manual_seed(run.seed)
    contender, setting = CONTENDERS[run.contender], run.setting
    model, constrained, head = _network(run, data)
    loader = data.train_dataloader()
    steps = max(1, round(run.epochs * len(loader)))
    optimizer = build_optimizer(setting.optimizer, model, setting.lr, weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    radius, temperature = PIXEL_RANGE * setting.radius, PIXEL_RANGE * setting.temperature

    start = time.process_time()
    with suppress(FloatingPointError), contender.constrain(constrained, optimizer):
        for x, y in islice(chain.from_iterable(repeat(loader)), steps):
            optimizer.zero_grad()
            logits = _forward(model, x, run.bfloat16)
            if radius:
                margin_loss(logits, y, head.get_parameter("weight"), radius, temperature).backward()
            else:
                cross_entropy(logits / temperature, y).backward()
            optimizer.step()
            schedule.step()
        model(x)  # torchlip's layers take in the last update only at a forward pass in training mode
    seconds = time.process_time() - start

    if not all(weight.isfinite().all() for weight in model.parameters()):
        return Score(0.0, 0.0, 0.0, seconds)
    validation, test = (certify(model, loader, p=2) for loader in (data.val_dataloader(), data.test_dataloader()))
    radius = PIXEL_RANGE * run.radius
    return Score(validation.accuracy(radius), test.accuracy(0), test.accuracy(radius), seconds)
