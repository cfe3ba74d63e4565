"""Certified l2 accuracy of plain layers under lipreg's projection, against deel-torchlip's orthogonal layers.

Both contenders get the same network, centring, free head, margin loss, batches and grid of settings. Each trains every
setting with seed 0, and then the one with the best certified accuracy on validation with the other seeds. Shorter runs
of that setting give the plot against training time. `lipreg.certify` scores them all, on the whole test set.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch

from benchmarks.certified.report import Outcome, describe, plot
from benchmarks.certified.results import Results
from benchmarks.certified.rows import ROWS, Row
from benchmarks.certified.training import CONTENDERS, Run, Score, Setting, train
from lipreg import NoisyDataModule

VALIDATION_SHARE = 0.1  # of the training rows, so that the test set stays whole
SHORTER_RUNS = (1 / 10, 1 / 3)  # as shares of a row's epochs


def measure(row: Row, contenders: Sequence[str], seeds: int, score: Callable[[Run], Score]) -> dict[str, Outcome]:
    """Run a row. The contenders take turns, so that both see the same machine."""

    def trial(contender: str, setting: Setting, seed: int = 0, share: float = 1.0) -> Score:
        epochs = share * row.epochs
        return score(
            Run(contender, row.source, row.radius, row.hidden, epochs, row.batch_size, setting, seed, row.bfloat16)
        )

    validation = {(name, setting): trial(name, setting).validation for setting in row.grid for name in contenders}
    outcomes = {name: Outcome(max(row.grid, key=lambda s: validation[name, s]), [], []) for name in contenders}
    for seed in range(seeds):
        for name, outcome in outcomes.items():
            if name == "lipreg" or seed < (row.torchlip_seeds or seeds):
                outcome.seeds.append(trial(name, outcome.setting, seed))
    for share in (*SHORTER_RUNS, 1.0):
        for name, outcome in outcomes.items():
            outcome.curve.append(trial(name, outcome.setting, share=share))
    return outcomes


def trainer(data_dir: str, cifar10: str = "cifar10") -> Callable[[Run], Score]:
    """`train`, on data that is read once, and only if a run needs it."""

    @cache
    def source(name: str, batch_size: int) -> NoisyDataModule:
        return NoisyDataModule(
            cifar10 if name == "cifar10" else name,
            batch_size=batch_size,
            val_split=VALIDATION_SHARE,
            augment="flip" if name == "cifar10" else False,
            data_dir=data_dir,
        )

    def train_and_log(run: Run) -> Score:
        score = train(run, source(run.source, run.batch_size).variant(noise=0.0, seed=run.seed))
        print(
            f"{run.contender}, {run.source}, {run.epochs:.3g} epochs, seed {run.seed}, {run.setting}: "
            f"{score.validation:.1%} certified on validation, {score.seconds:.1f} s",
            file=sys.stderr,
        )
        return score

    return train_and_log


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.certified", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data-dir", default="~/.cache/lipreg", help="where the data sets are, or are downloaded to")
    parser.add_argument("--cifar10", default="cifar10", metavar="FILE", help="all of CIFAR-10, as an .npz file")
    parser.add_argument(
        "--out", type=Path, default="runs/certified", help="for the plot, and for results.json, whose runs are reused"
    )
    arguments = parser.parse_args(argv)
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    if "deel-torchlip" in arguments.contenders and not importlib.util.find_spec("deel"):
        parser.error("deel-torchlip is missing: pip install 'lipreg[benchmarks]', or pass --contenders lipreg")
    try:
        results = Results(arguments.out / "results.json")
    except ValueError as error:
        parser.error(f"cannot resume from {arguments.out}: {error}")

    torch.set_num_threads(1)  # times are CPU seconds of one thread
    train_run, measured = trainer(arguments.data_dir, arguments.cifar10), {}
    for name in arguments.rows:
        measured[name] = measure(
            ROWS[name], arguments.contenders, arguments.seeds, lambda run: results.score(run, train_run)
        )
        print(describe(name, measured[name]), flush=True)
        plot(measured).savefig(arguments.out / "certified-time.png", dpi=120)
    print(f"Plot: {arguments.out / 'certified-time.png'}")


if __name__ == "__main__":
    main()
