"""Certified l2 accuracy of plain layers under lipreg's projection, against deel-torchlip's orthogonal layers.

Both contenders get the same widths, orthogonal start, loss, loop and grid. The setting with the best certified
accuracy on the validation split is trained with each seed and scored on the test split by `lipreg.certify`.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from lipreg import NoisyDataModule, certify
from lipreg.constraints import project_after_step
from lipreg.models import GroupSort

Split = tuple[Tensor, Tensor]


class Task(NamedTuple):
    radius: float  # for pixels in [0, 1]
    epochs: int
    batch_size: int


class Setting(NamedTuple):
    optimizer: str
    lr: float
    temperature: float


class Score(NamedTuple):
    accuracy: float
    certified: float
    seconds: float


@dataclass(frozen=True)
class Contender:
    dense: Callable[[int, int], nn.Module]
    activation: Callable[[], nn.Module]
    constrain: Callable[[nn.Module, Optimizer], AbstractContextManager[object]]


TASKS = {"digits": Task(0.25, epochs=40, batch_size=128), "fashion_mnist": Task(0.5, epochs=5, batch_size=256)}
HIDDEN = (128, 128)
OPTIMIZERS = [("adam", 3e-3), ("adam", 1e-2), ("sgd", 0.1), ("sgd", 0.3)]
GRID = [Setting(*optimizer, temperature) for optimizer, temperature in product(OPTIMIZERS, (0.25, 0.5, 1.0))]


def contenders() -> dict[str, Contender]:
    try:
        from deel import torchlip
    except ImportError as error:
        raise SystemExit("This benchmark needs deel-torchlip: pip install 'lipreg[benchmarks]'") from error

    def orthogonal_linear(inputs: int, outputs: int) -> nn.Linear:
        layer = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
        return layer

    def clip(model: nn.Module, optimizer: Optimizer) -> AbstractContextManager[object]:
        return project_after_step(model, optimizer, bound=1.0, p=2, method="clip")

    return {
        "lipreg": Contender(orthogonal_linear, GroupSort, clip),
        "deel-torchlip": Contender(torchlip.SpectralLinear, torchlip.GroupSort2, lambda *_: nullcontext()),
    }


def run(contender: Contender, task: Task, setting: Setting, train: Split, held_out: Split, seed: int) -> Score:
    """Train one network, and score it on `held_out`. One that diverges scores 0."""
    torch.manual_seed(seed)
    x, y = train
    widths = x.shape[1], *HIDDEN, int(y.max()) + 1
    layers = [layer for pair in pairwise(widths) for layer in (contender.dense(*pair), contender.activation())]
    model = nn.Sequential(*layers[:-1])
    order = torch.Generator().manual_seed(seed)
    batches = [
        rows for _ in range(task.epochs) for rows in torch.randperm(len(x), generator=order).split(task.batch_size)
    ]
    optimizer = (
        torch.optim.Adam(model.parameters(), setting.lr, fused=True)
        if setting.optimizer == "adam"
        else torch.optim.SGD(model.parameters(), setting.lr, momentum=0.9, fused=True)
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    start = time.process_time()
    with suppress(FloatingPointError), contender.constrain(model, optimizer):
        for rows in batches:
            optimizer.zero_grad()
            # The factor in front keeps the gradient's size, and so SGD's best rate, alike at each temperature.
            (setting.temperature * cross_entropy(model(x[rows]) / setting.temperature, y[rows])).backward()
            optimizer.step()
            schedule.step()
    seconds = time.process_time() - start
    if not all(weight.isfinite().all() for weight in model.parameters()):
        return Score(0.0, 0.0, seconds)
    certificate = certify(model, [held_out], p=2)
    return Score(certificate.accuracy(0), certificate.accuracy(task.radius), seconds)


def load(name: str, data_dir: str) -> list[Split]:
    """The training, validation and test splits, flat and with pixels in [0, 1]."""
    data = NoisyDataModule(name, data_dir=data_dir)
    data.setup()
    return [((x.flatten(1) + 1) / 2, y) for x, y in (data.train[:], data.val[:], data.test[:])]


def compare(name: str, data_dir: str, seeds: int) -> None:
    task, (train, validation, test) = TASKS[name], load(name, data_dir)
    print(f"\n{name}, l2 radius {task.radius}", flush=True)
    field, best = contenders(), {}
    for label, contender in field.items():
        scores = {setting: run(contender, task, setting, train, validation, seed=0).certified for setting in GRID}
        best[label] = max(scores, key=scores.__getitem__)
        print(f"  {label} chose {best[label]}: {scores[best[label]]:.1%} certified on validation", flush=True)

    # The contenders take turns, so that both see the same machine.
    rounds = [[run(field[label], task, best[label], train, test, seed) for label in field] for seed in range(seeds)]
    means = []
    for label, runs in zip(field, zip(*rounds, strict=True), strict=True):
        means.append(mean := Score(*map(statistics.mean, zip(*runs, strict=True))))
        low, high = min(score.certified for score in runs), max(score.certified for score in runs)
        print(
            f"  {label:<14} accuracy {mean.accuracy:.1%}  certified {mean.certified:.1%} ({low:.1%} to {high:.1%})  "
            f"training {mean.seconds:.1f} s"
        )
    ours, theirs = means
    gap, share = 100 * (ours.certified - theirs.certified), ours.seconds / theirs.seconds
    print(f"  certified accuracy {gap:+.1f} points (target: at least 0){'' if gap >= 0 else ' MISSED'}")
    print(f"  training time {share:.2f}x (target: at most 0.5){'' if share <= 0.5 else ' MISSED'}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.certified", description=__doc__)
    parser.add_argument("--data", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--data-dir", default="~/.cache/lipreg", help="where Fashion-MNIST is, or is downloaded to")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args(argv)
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    torch.set_num_threads(1)  # times are CPU seconds of one thread
    for name in arguments.data:
        compare(name, arguments.data_dir, arguments.seeds)


if __name__ == "__main__":
    main()
