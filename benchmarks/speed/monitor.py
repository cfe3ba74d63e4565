"""The complexity monitor: one measurement, as a share of an epoch's training steps."""

import tempfile
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed import cases
from benchmarks.speed.cases import Case
from benchmarks.speed.harness import Contenders, Row, Target
from lipreg import ComplexityMonitor
from lipreg.models import Classifier

WORDS = 1_000


def strided_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    blocks = [
        layer
        for channels in pairwise((shape[0], 16, 32, 64, 64))
        for layer in (nn.Conv2d(*channels, 3, stride=2, padding=1), nn.BatchNorm2d(channels[1]), nn.ReLU())
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


class TextClassifier(nn.Module):
    def __init__(self, shape: tuple[int, ...], classes: int, width: int = 256) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, width), nn.Embedding(shape[0], width)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True), 2)
        self.head = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        vectors = self.words(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.encoder(vectors).mean(1))


LARGE_IMAGES = Case("CNN on 512x512 images", strided_cnn, (3, 512, 512), 8)
TEXT = Case("transformer of width 256 on 128 tokens", TextClassifier, (128,), 8, convolutional=False)


def contenders(case: Case, rows: int) -> Contenders:
    network, (x, y) = case.network(), case.batch()
    if case is TEXT:
        x = torch.randint(WORDS, x.shape)
    data = TensorDataset(x[:1].expand(rows, *case.input_shape), y[:1].expand(rows))
    optimizer = cases.adam(network)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(network(x), y.random_(10)).backward()
        optimizer.step()

    def stop(trainer: L.Trainer, *args: Any) -> None:  # the monitor sizes its sample by the whole epoch
        trainer.should_stop = True

    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    monitor, model = ComplexityMonitor(), Classifier(network)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[LambdaCallback(on_train_batch_end=stop)],
        logger=(logger := TensorBoardLogger(folder.name)),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(data, case.batch_size))

    def end_of_epoch(folder: object = folder) -> None:  # the folder lives as long as this function
        monitor.on_train_batch_start(trainer, model, (x, y), 0)
        monitor.on_train_epoch_end(trainer, model)
        monitor.on_train_epoch_start(trainer, model)

    weakref.finalize(end_of_epoch, logger.finalize, "success")  # its thread must stop writing before the folder goes
    return {"lipreg": end_of_epoch, "step": step}


def row(case: Case, rows: int, limit: float) -> Row:
    steps = rows // case.batch_size
    share = Target("share of an epoch", lambda s: s["lipreg"] / (steps * s["step"]), at_most=limit, format="{:.1%}")
    name = f"{case.name}, {steps:,} steps"
    return Row("the monitor, once, with TensorBoard", name, partial(contenders, case, rows), (share,), rounds=3)


def rows() -> Iterator[Row]:
    yield row(LARGE_IMAGES, 32, limit=1.0)
    yield row(LARGE_IMAGES, 400, limit=0.1)
    yield row(TEXT, 2_000, limit=0.1)
    yield row(cases.MLP_2K, 50_000, limit=0.05)
