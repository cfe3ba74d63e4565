"""How long a run will take, judged from a few of its steps."""

import time
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lipreg.study.methods import build_constraint
from lipreg.study.plan import Run
from lipreg.study.recipe import Recipe

_UNTIMED_STEPS = 2  # the first steps also allocate memory and choose kernels
_SECONDS_TO_TIME = 0.5
_EVALUATION_SHARE = 1 / 3  # the time to evaluate a row, as a share of the time to train on it


def run_seconds(recipe: Recipe, run: Run) -> float:
    """The time of the run's training steps and validation passes."""
    data, clock = recipe.clean_data(), _Clock()
    with recipe.isolated(), suppress(FloatingPointError):  # a study records a run that diverges, and goes on
        trainer = recipe.trainer([*([build_constraint(run.constraint)] if run.constraint else []), clock])
        trainer.limit_val_batches = 0
        trainer.fit(recipe.build(run, data), data.train_dataloader())
    rows = len(data.train) + _EVALUATION_SHARE * len(data.val)
    return clock.seconds_per_batch * recipe.epochs * rows / min(data.batch_size, len(data.train))


class _Clock(Callback):
    """Times some batches, and then ends the fit. Under gradient accumulation, several of them make one step."""

    seconds_per_batch = 0.0
    _start: float | None = None
    _timed_batches = 0

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        outputs["loss"].item()  # waits for a GPU
        if self._start is not None:
            self._timed_batches += 1
            elapsed = time.perf_counter() - self._start
            self.seconds_per_batch, trainer.should_stop = elapsed / self._timed_batches, elapsed >= _SECONDS_TO_TIME
        elif trainer.global_step >= _UNTIMED_STEPS:
            self._start = time.perf_counter()
