"""One run: train, measure, and return a record. The same function serves this process, a pool and a cluster."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from typing_extensions import override

from lipreg.callbacks.monitor import ComplexityMonitor
from lipreg.data import NoisyDataModule
from lipreg.functional import complexity
from lipreg.layers import find_layers
from lipreg.models.base import Architecture
from lipreg.norms import order_name
from lipreg.prediction.stored import copy_weights
from lipreg.study.folder import Record
from lipreg.study.methods import build_constraint
from lipreg.study.plan import SPLITS, Run
from lipreg.study.recipe import Recipe, chosen_layers
from lipreg.study.resuming import Resumable

MEASUREMENTS = 10  # by the monitor in each run; on a small model, each costs as much as an epoch
COMPLEXITY_ROWS = 256


class Job(NamedTuple):
    """What a worker is asked to do.

    Attributes:
        keep_best: Whether to measure the run's best epoch as well as its last.
        keep_weights: Whether the record brings the measured ``weights`` back, as safetensors files by stage.
        reference: What was measured on the run's reference.
        checkpoint: The file in which a long run keeps its progress, if the worker can reach the study's folder.
    """

    run: Run
    keep_best: bool
    keep_weights: bool
    reference: Mapping[str, Any] | None
    checkpoint: Path | None = None


Outcomes = Generator[tuple[Job, Record], None, None]
Executor = Callable[[Sequence[Job]], Outcomes]


def failure(error: str, status: str = "failed") -> Record:
    return {"status": status, "error": error}


def train(recipe: Recipe, job: Job, worker: int = 0) -> Record:
    """Carry out a job. Whatever goes wrong is in the record, not raised."""
    if job.run.reference and not job.reference:
        return failure("the unconstrained run, whose norms set the bounds, did not finish")
    start = time.perf_counter()
    try:
        with recipe.isolated():
            record = _train(recipe, job, worker)
    except SystemExit as error:  # Lightning turns Ctrl-C into this
        raise error.__context__ or error from None
    except FloatingPointError as error:
        record = failure(str(error), "diverged")
    except Exception as error:
        record = failure(f"{type(error).__name__}: {error}")
    return record | {"seconds": round(record.get("seconds", 0) + time.perf_counter() - start, 3)}


def _train(recipe: Recipe, job: Job, worker: int) -> Record:
    data = recipe.data.variant(noise=job.run.noise, seed=job.run.seed)
    torch.manual_seed(job.run.seed)
    model, history = recipe.build(job.run, data), _History()
    watch, constraints = _Watch(job.keep_best), _constraints(job, model)
    monitor = ComplexityMonitor(every_n_epochs=math.ceil(recipe.epochs / MEASUREMENTS))
    resumable = [Resumable(job.checkpoint, history.values)] if job.checkpoint else []
    trainer = recipe.trainer([*constraints, monitor, watch, *resumable], worker, history)
    saved = job.checkpoint if job.checkpoint and job.checkpoint.exists() else None
    try:
        trainer.fit(model, data.train_dataloader(), data.val_dataloader(), ckpt_path=saved, weights_only=True)
    except Exception as error:
        if saved and not trainer.global_step:
            raise ValueError(f"cannot resume from {saved} ({error}): delete it to start the run again") from error
        raise

    record: Record = {
        "status": "finished",
        "bounds": dict(constraints[0].bounds) if constraints else {},
        "batch_norms": [layer.name for layer in find_layers(model) if layer.operator.is_diagonal],
        "history": {tag: list(values.items()) for tag, values in history.values.items()},
        "weights": {},
        "seconds": sum(callback.earlier_seconds for callback in resumable),
    }
    stages = {"last": (trainer.current_epoch, copy_weights(model))}
    if job.keep_best:
        stages["best"] = watch.best_epoch, watch.best_weights
    tester = recipe.trainer(worker=worker)  # it has none of the training's callbacks
    for stage, (epoch, weights) in stages.items():
        model.load_state_dict(weights)
        record[stage] = {"epoch": epoch, **_measure(recipe, model, data, tester)}
        if job.keep_weights:
            record["weights"][stage] = safetensors.torch.save(weights)
    return record


def _constraints(job: Job, model: LightningModule) -> list[Any]:
    """The run's callback, if it has one, with any fractions turned into bounds."""
    if not job.run.constraint:
        return []
    if not job.reference:
        return [build_constraint(job.run.constraint)]
    norms = job.reference["norms"][order_name(job.run.constraint["p"])]
    bound = {layer.name: share * norms[layer.name] for layer, share in chosen_layers(job.run, model).items()}
    return [build_constraint(job.run.constraint, bound=bound)]


def _measure(recipe: Recipe, model: Architecture, data: NoisyDataModule, trainer: Trainer) -> dict[str, Any]:
    """The scores on each whole split, the complexity measures on a sample of the test split, and the layers' norms."""
    metrics: dict[str, float] = {}
    for split in SPLITS:
        trainer.test(model, data.evaluation_loader(split), verbose=False)
        metrics |= {f"{split}_{name}": value for name, value in _under("test/", trainer).items()}

    # The Trainer has moved the model back to the CPU, and left it in the precision in which it trained.
    dtype = torch.float64 if model.dtype == torch.float64 else torch.float32
    model.to(trainer.strategy.root_device, dtype).eval()
    x, y = data.test[:COMPLEXITY_ROWS]
    totals, norms = complexity(model, [(x.to(model.device, dtype), y.to(model.device))])
    if recipe.scoring.scores:
        clean = recipe.clean_data(data.seed) if data.noise else data
        metrics |= recipe.scoring.measure(model, clean, data.val.y)
    return {"metrics": metrics | totals, "norms": norms}


def _under(prefix: str, trainer: Trainer) -> dict[str, float]:
    metrics = trainer.callback_metrics.items()
    return {tag.removeprefix(prefix): float(value) for tag, value in metrics if tag.startswith(prefix)}


class _History(DummyLogger):
    """Keeps each tag's last value in each epoch, counted from 1."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, dict[int, float]] = defaultdict(dict)

    @property
    @override
    def experiment(self) -> Any:
        return None

    @override
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        for tag, value in metrics.items():
            if tag != "epoch":
                self.values[tag][int(metrics["epoch"]) + 1] = value


class _Watch(Callback):
    """Ends a run that has diverged, and keeps the weights with the best validation score, then loss."""

    def __init__(self, keep_best: bool) -> None:
        self.keep_best = keep_best
        self.best_rank = (-math.inf, -math.inf)
        self.best_epoch = 0
        self.best_weights: dict[str, torch.Tensor] = {}

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scores, epoch = _under("val/", trainer), trainer.current_epoch + 1
        if not math.isfinite(scores["loss"]):
            raise FloatingPointError(f"the validation loss is {scores['loss']} in epoch {epoch}")
        rank = scores["r2" if "r2" in scores else "accuracy"], -scores["loss"]
        if self.keep_best and (rank > self.best_rank or not self.best_weights):
            self.best_rank, self.best_epoch = rank, epoch
            self.best_weights = copy_weights(pl_module)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("best_rank", "best_epoch", "best_weights")}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)
