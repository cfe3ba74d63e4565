"""The complexity monitor: one measurement, as a share of an epoch's training steps."""

import tempfile
from collections.abc import Iterator
from functools import partial

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed import cases
from benchmarks.speed.cases import Case
from benchmarks.speed.harness import Contenders, Row, Target
from lipreg import ComplexityMonitor
from lipreg.functional import complexity
from lipreg.models import Classifier

DIGITS, ADULT, IMAGES = 1_078, 29_304, 50_000  # training rows; Fashion-MNIST and CIFAR-10 have as many


def contenders(case: Case, as_callback: bool) -> Contenders:
    network = case.network()
    x, y = torch.randn(256, *case.input_shape), torch.randint(10, (256,))
    loader = DataLoader(TensorDataset(x, y), case.batch_size)
    step = cases.training_step(case, network, cases.adam(network))
    if not as_callback:
        return {"lipreg": partial(complexity, network, list(loader)), "step": step}

    folder, monitor, model = (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True),
        ComplexityMonitor(),
        Classifier(network),
    )
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=1,
        logger=TensorBoardLogger(folder.name),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader)

    def end_of_epoch(folder: object = folder) -> None:  # the folder lives as long as this function
        monitor.on_train_batch_start(trainer, model, (x, y), 0)
        monitor.on_train_epoch_end(trainer, model)

    return {"lipreg": end_of_epoch, "step": step}


def row(case: Case, samples: int, as_callback: bool) -> Row:
    steps = samples / case.batch_size
    limit = 0.05 if case is cases.MLP_2K else None
    share = Target("share of an epoch", lambda s: s["lipreg"] / (steps * s["step"]), at_most=limit, format="{:.1%}")
    work = f"complexity measures, {'callback with TensorBoard' if as_callback else 'function'}"
    return Row(work, f"{case.name}, {samples:,} rows", partial(contenders, case, as_callback), (share,), rounds=3)


def rows() -> Iterator[Row]:
    small = [(cases.SMALL_MLP, DIGITS), (cases.SHALLOW, ADULT), (cases.MLP_2K, IMAGES)]
    for case, samples in small:
        yield row(case, samples, as_callback=False)
    for case, samples in [*small, *((case, IMAGES) for case in (cases.PLAIN_CNN, *cases.UNTUNED))]:
        yield row(case, samples, as_callback=True)
