"""Resuming a long run from its last saved epoch."""

import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from typing_extensions import override

FORMAT = 1
SECONDS_BETWEEN_SAVES = 60.0  # so a short run writes nothing


class Resumable(Checkpoint):
    """Saves a checkpoint at the end of an epoch, at most once a minute, with the run's curves in it.

    Attributes:
        earlier_seconds: How long the run had trained before it was resumed.
    """

    def __init__(self, file: Path, curves: dict[str, dict[int, float]]) -> None:
        self.file, self.curves, self.earlier_seconds = file, curves, 0.0
        self._started = self._saved = time.perf_counter()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if time.perf_counter() - self._saved >= SECONDS_BETWEEN_SAVES:
            if (loss := trainer.callback_metrics.get("train/loss")) is not None:  # the logger gets it after this hook
                self.curves["train/loss"][trainer.current_epoch + 1] = loss.item()
            trainer.save_checkpoint(draft := self.file.with_suffix(".draft"), weights_only=False)
            draft.replace(self.file)
            self._saved = time.perf_counter()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.pop("hyper_parameters", None)  # they may hold a user's function, which only pickle could store

    @override
    def state_dict(self) -> dict[str, Any]:
        seconds = self.earlier_seconds + time.perf_counter() - self._started
        return {"format": FORMAT, "curves": dict(self.curves), "seconds": seconds}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (found := state_dict["format"]) != FORMAT:
            raise ValueError(f"it has format {found}, but this lipreg reads format {FORMAT}")
        self.curves.update(state_dict["curves"])
        self.earlier_seconds = state_dict["seconds"]
