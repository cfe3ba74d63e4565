"""The l1 and l-infinity projection."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.speed import cases
from benchmarks.speed.cases import Case
from benchmarks.speed.harness import Contenders, Row, Target, adds, faster, multiple
from lipreg import LipschitzProjection
from lipreg.constraints import project_after_step
from lipreg.models import Classifier

BOUND = 8.0
WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.BatchNorm1d, nn.BatchNorm2d)


class Idle(Optimizer):
    """An optimizer that only fires its hooks, so that a projection can be timed alone."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network.parameters(), {})

    def step(self, closure: object = None) -> None:  # type: ignore[override]
        return None


@torch.no_grad()
def straightforward(layers: Sequence[nn.Module], p: float) -> None:
    for layer in layers:
        weight = layer.get_parameter("weight")
        if weight.ndim == 1:
            norm = (weight / (layer.get_buffer("running_var") + 1e-5).sqrt()).abs().max()
        elif p == 1:
            grouped = weight.unflatten(0, (getattr(layer, "groups", 1), -1))
            norm = grouped.abs().sum((1, *range(3, grouped.ndim))).max()
        else:
            norm = weight.abs().sum(tuple(range(1, weight.ndim))).max()
        weight.div_((norm / BOUND).clamp(min=1))


@torch.no_grad()
def read_and_rescale(layers: Sequence[nn.Module]) -> None:
    for layer in layers:
        weight = layer.get_parameter("weight")
        weight.sum()
        weight.mul_(1.0)


def alone(case: Case, p: float) -> Contenders:
    def after_step(work: Callable[[Sequence[nn.Module]], None]) -> Callable[[], None]:
        network = case.network()
        layers, optimizer = [module for module in network.modules() if isinstance(module, WEIGHTED)], Idle(network)
        optimizer.register_step_post_hook(lambda *_: work(layers))
        return optimizer.step

    ours, plain = case.network(), case.network()
    project_after_step(ours, optimizer := Idle(ours), BOUND, p)
    return {
        "lipreg": optimizer.step,
        "straightforward": after_step(partial(straightforward, p=p)),
        "read and rescale": after_step(read_and_rescale),
        "step": cases.training_step(case, plain, cases.adam(plain)),
    }


def in_trainer(case: Case, steps: int) -> Contenders:
    return {
        "lipreg": cases.fit(case, steps, Classifier(case.network()), LipschitzProjection(BOUND, "inf")),
        "plain fit": cases.fit(case, steps, Classifier(case.network())),
    }


def _budget(case: Case) -> float | None:
    """The target for the share of a step. There is none for the small MLP."""
    return 0.03 if case.convolutional else None if case is cases.SMALL_MLP else 0.05


def rows() -> Iterator[Row]:
    mlps = [cases.SMALL_MLP, cases.MLP_2K, cases.MLP_4K, cases.MLP_8K]
    for p, name in ((math.inf, "l-inf"), (1, "l1")):
        for case in [*mlps, cases.SHALLOW, cases.PLAIN_CNN, cases.VGG19, cases.WRN, *cases.UNTUNED]:
            targets = (
                Target("share of a step", lambda s: s["lipreg"] / s["step"], at_most=_budget(case), format="{:.1%}"),
                faster("straightforward", 5 if case is cases.MLP_4K else 2),
                multiple("read and rescale", 1.5),
            )
            yield Row(f"{name} projection, plain loop", case.name, partial(alone, case, p), targets)
    for case, steps in ((cases.SMALL_MLP, 200), (cases.MLP_2K, 30), (cases.SHALLOW, 100), (cases.PLAIN_CNN, 10)):
        work, label = "l-inf projection, callback", f"{case.name}, {steps} steps"
        yield Row(work, label, partial(in_trainer, case, steps), (adds("plain fit", _budget(case)),))
