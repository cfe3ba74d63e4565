"""A whole study, report included, against the same runs as one would script them with Lightning alone.

Set ``LIPREG_DATA_DIR`` to the folder that holds Adult, or should. Without it, made-up rows of Adult's shape stand in.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import make_classification
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.harness import Contenders, Row, faster
from lipreg import NoisyDataModule
from lipreg.study import Study, dropout, penalty, projection

DATA_DIR = os.environ.get("LIPREG_DATA_DIR", "")
SEEDS, EPOCHS = 2, 8
DROPOUT, L2_WEIGHT, FRACTION = 0.5, 1e-3, 0.5


def rows() -> Iterator[Row]:
    case = f"{'Adult' if DATA_DIR else 'rows shaped like Adult'}, {4 * SEEDS} runs of {EPOCHS} epochs"
    yield Row("A whole study", case, contenders, (faster("Lightning script", 3),), rounds=1, warm_up=False)


def contenders() -> Contenders:
    def in_scratch_folder(function: Callable[[Any, str], None]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            function(source, folder)

    source = "adult" if DATA_DIR else make_classification(48_842, 14, random_state=0)
    return {"lipreg": partial(in_scratch_folder, study), "Lightning script": partial(in_scratch_folder, script)}


def study(source: Any, folder: str) -> None:
    methods = [dropout(DROPOUT), penalty("l2", L2_WEIGHT), projection("inf", fractions=[FRACTION])]
    # The script, too, takes no score but accuracy.
    Study(source, {"data_dir": DATA_DIR}, methods, seeds=SEEDS, epochs=EPOCHS, scores=()).run(folder, progress=False)


def script(source: Any, folder: str) -> None:
    """It takes early stopping from the unregularized run's checkpoint, measures no complexity and draws nothing."""
    data = NoisyDataModule(source, data_dir=DATA_DIR)
    for seed in range(SEEDS):
        run = partial(fit_and_test, data.variant(noise=0.0, seed=seed), folder)
        free = Network()
        run(free, ModelCheckpoint(monitor="val/accuracy", mode="max"))
        run(Network(dropout=DROPOUT))
        run(Network(l2_weight=L2_WEIGHT))
        run(Network(bounds=[FRACTION * norm for norm in free.last_norms]))


def fit_and_test(data: NoisyDataModule, folder: str, model: "Network", best: ModelCheckpoint | None = None) -> None:
    train, val, test = (TensorDataset(*split[:]) for split in (data.train, data.val, data.test))
    loaders = [DataLoader(split, batch_size=1024) for split in (train, val, test)]
    trainer = L.Trainer(
        max_epochs=EPOCHS,
        default_root_dir=folder,
        callbacks=best,
        enable_checkpointing=bool(best),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(train, batch_size=128, shuffle=True), loaders[1])
    trainer.test(model, loaders, verbose=False)
    if best:
        trainer.test(model, loaders, ckpt_path="best", verbose=False)


class Network(L.LightningModule):
    def __init__(self, dropout: float = 0.0, l2_weight: float = 0.0, bounds: Sequence[float] = ()) -> None:
        super().__init__()
        first, second, last = nn.Linear(14, 256), nn.Linear(256, 256), nn.Linear(256, 2)
        self.layers = nn.Sequential(first, nn.ReLU(), nn.Dropout(dropout), second, nn.ReLU(), nn.Dropout(dropout), last)
        self.weights = [first.weight, second.weight, last.weight]
        self.l2_weight, self.bounds = l2_weight, bounds

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss + self.l2_weight * sum(w.square().sum() for w in self.weights) if self.l2_weight else loss

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        for weight, bound in zip(self.weights, self.bounds, strict=False):
            weight /= (weight.abs().sum(1).max() / bound).clamp(min=1)

    def on_train_end(self) -> None:
        self.last_norms = [weight.abs().sum(1).max().item() for weight in self.weights]

    def validation_step(self, batch: list[Tensor], index: int, dataloader_idx: int = 0) -> None:
        logits, y = self.layers(batch[0]), batch[1]
        self.log_dict({"val/loss": F.cross_entropy(logits, y), "val/accuracy": (logits.argmax(1) == y).float().mean()})

    test_step = validation_step
