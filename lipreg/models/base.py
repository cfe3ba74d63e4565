"""The training, evaluation and optimizer logic that every shipped model shares."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypedDict, Unpack, get_args, get_origin

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric
from typing_extensions import override

from lipreg.checks import number, one_of, whole_number
from lipreg.functional import margin_loss
from lipreg.internals.lightning import RUNNING_HOOK_ATTRIBUTE, initial_hyperparameters, trainer_of
from lipreg.mixins import DARC1Mixin, JacobianMixin, L2Mixin, LCNNMixin
from lipreg.models.blocks import last_dense_layer
from lipreg.models.objectives import CrossEntropy, SquaredError
from lipreg.models.optimizers import OptimizerName, build_optimizer

ScheduleName = Literal["steps", "cosine"]


class TrainingOptions(TypedDict, total=False):
    """The keyword arguments that every model takes.

    Attributes:
        optimizer: ``"adam"`` (the default), ``"adamw"``, ``"sgd"``, which has Nesterov momentum 0.9, or ``"muon"``,
            which is `MuonWithAdamW`.
        lr: The initial learning rate, by default 1e-3.
        weight_decay: The optimizer's own weight decay, on all parameters. By default none.
        schedule: ``"steps"`` (the default) follows ``milestones``. ``"cosine"`` takes the rate to 0 over the fit.
        milestones: The epochs after which the learning rate is multiplied by ``gamma``. By default none.
        gamma: By default 0.1.
        radius: Above 0, a classifier trains for this certified l2 radius, with `margin_loss` at its ``temperature``.
        l2_weight: The weight of the L2 penalty. Each penalty is off by default.
        darc1_weight: The weight of the DARC1 penalty.
        lcnn_weight: The weight of the LCNN penalty.
        jacobian_weight: The weight of the Jacobian penalty.
        jacobian_projections: How many random directions estimate the Jacobian penalty, by default one.
        jacobian_every_n_steps: Apply the Jacobian penalty in every n-th update only, n times as strongly. By default 1.
    """

    optimizer: OptimizerName
    lr: float
    weight_decay: float
    schedule: ScheduleName
    milestones: Sequence[int]
    gamma: float
    radius: float
    l2_weight: float
    darc1_weight: float
    lcnn_weight: float
    jacobian_weight: float
    jacobian_projections: int
    jacobian_every_n_steps: int


class _RunningMean:
    """A sum on the model's device, cheaper than a metric's update."""

    total: Tensor | float = 0.0
    count = 0

    def add(self, value: Tensor) -> None:
        self.total, self.count = self.total + value.detach().float(), self.count + 1


class Model(L2Mixin, DARC1Mixin, LCNNMixin, JacobianMixin, LightningModule):
    """Train ``network`` on ``(x, y)`` batches.

    Everything is logged once an epoch, because a call of ``self.log`` costs as much as a small network's step.
    The keyword arguments are described in `TrainingOptions`; a subclass changes their defaults by setting the
    class attributes of the same names.
    """

    objective: CrossEntropy | SquaredError
    optimizer: OptimizerName = "adam"
    lr: float = 1e-3
    weight_decay: float = 0.0
    schedule: ScheduleName = "steps"
    milestones: Sequence[int] = ()
    gamma: float = 0.1
    radius: float = 0.0

    def __init__(self, network: nn.Module, **options: Unpack[TrainingOptions]) -> None:
        super().__init__()
        _check(options)
        self.save_hyperparameters(ignore="network")
        for hyperparameters in (self.hparams, initial_hyperparameters(self)):
            hyperparameters.update({name: _plain(value) for name, value in hyperparameters.items()})
        for name, value in options.items():
            setattr(self, name, _plain(value))
        self.network = network
        self._train_loss = _RunningMean()
        self._random_state: dict[str, Tensor] = {}
        self._metrics: dict[str, Metric] = {}  # made anew for each pass, so never part of the module tree

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if name == RUNNING_HOOK_ATTRIBUTE:  # Lightning sets it some 40 times a step, and Module's own checks are slow
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        # Lightning refuses to clip a fused optimizer's gradients under mixed precision.
        trainer = trainer_of(self)
        clips_mixed = trainer is not None and bool(trainer.gradient_clip_val) and "mixed" in trainer.precision
        fused = self.device.type in ("cpu", "cuda") and not clips_mixed
        optimizer = build_optimizer(self.optimizer, self, self.lr, self.weight_decay, fused)
        if self.schedule == "cosine":
            cosine = torch.optim.lr_scheduler.LambdaLR(optimizer, _cosine(self.trainer.estimated_stepping_batches))
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}
        if not self.milestones:
            return optimizer
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, list(self.milestones), self.gamma)]

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Keep the random state, which Lightning does not, so that a resumed run draws the same dropout masks."""
        super().on_save_checkpoint(checkpoint)
        if "optimizer_states" in checkpoint:
            checkpoint["random_state"] = {self.device.type: self._random().get_rng_state()}

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        resumes = trainer_of(self) is not None and self.trainer.state.fn == "fit"
        self._random_state = checkpoint.get("random_state", {}) if resumes else {}

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        self._train_loss = _RunningMean()
        if self.device.type in self._random_state:
            self._random().set_rng_state(self._random_state.pop(self.device.type).cpu())

    @override
    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        output, penalty = self.penalized_forward(x)
        loss = self._loss(output, y)
        self._train_loss.add(loss)
        return loss + penalty

    @override
    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        if self._train_loss.count:
            self.log("train/loss", self._train_loss.total / self._train_loss.count, prog_bar=True, sync_dist=True)
            self._train_loss = _RunningMean()

    @override
    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._score(batch, batch_idx)

    @override
    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        self._log_scores("val")

    @override
    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._score(batch, batch_idx)

    @override
    def on_test_epoch_end(self) -> None:
        super().on_test_epoch_end()
        self._log_scores("test")

    @override
    def predict_step(self, batch: Tensor | Sequence[Tensor]) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def _random(self) -> Any:
        return torch.random if self.device.type == "cpu" else torch.get_device_module(self.device)

    def _loss(self, output: Tensor, target: Tensor) -> Tensor:
        if not self.radius:
            return self.objective.loss(output, target)
        head = last_dense_layer(self.network)
        if head is None or not isinstance(self.objective, CrossEntropy):
            raise ValueError("To train for a radius, the model must be a classifier that ends in a Linear layer.")
        return margin_loss(output, target, head.weight, self.radius, self.objective.temperature)

    def _score(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        x, y = batch
        output = self(x)
        if batch_idx == 0 or not self._metrics:
            metrics = {"loss": MeanMetric(nan_strategy="disable"), **self.objective.scores(output)}
            self._metrics = {name: metric.to(self.device).set_dtype(torch.float32) for name, metric in metrics.items()}
        loss, *scores = self._metrics.values()
        # Repeating the loss weights it by the batch size: with nan_strategy="disable", MeanMetric ignores `weight`.
        loss.update(self._loss(output, y).float().expand(len(x)))
        for score in scores:
            score.update(*self.objective.pair(output, y))

    def _log_scores(self, stage: str) -> None:
        for name, metric in self._metrics.items():
            self.log(f"{stage}/{name}", metric.compute(), prog_bar=True, sync_dist=True)
        self._metrics = {}


class Classifier(Model):
    """Train any network that returns logits, with cross entropy or, given a ``radius``, with `margin_loss`.

    Logs ``train/loss`` (without the penalties), ``val/loss``, ``val/accuracy``, ``test/loss`` and ``test/accuracy``.

    Args:
        network: Maps a batch to logits. A checkpoint holds its weights, not its code, so pass it again to
            ``load_from_checkpoint(path, network=...)``.
        temperature: The loss sees ``logits / temperature``. A tightly bounded network cannot make large logits,
            and needs a temperature below 1 to learn. With a ``radius``, it is that of `margin_loss`.
        **options: The optimizer, the schedule and the penalties: see `TrainingOptions`.

    Examples:
        >>> model = Classifier(nn.Linear(4, 3), optimizer="sgd", lr=0.1, jacobian_weight=0.01)
        >>> model(torch.zeros(2, 4)).shape
        torch.Size([2, 3])
    """

    def __init__(self, network: nn.Module, *, temperature: float = 1.0, **options: Unpack[TrainingOptions]) -> None:
        super().__init__(network, **options)
        self.objective = CrossEntropy(temperature)


class Regressor(Model):
    """Train any network on a continuous target, with the mean squared error.

    Logs ``train/loss``, and ``loss``, ``r2`` and ``mae`` under ``val/`` and ``test/``.

    Args:
        network: Maps a batch to one number for each number of the target.
        **options: The optimizer, the schedule and the penalties: see `TrainingOptions`.
    """

    objective = SquaredError()


class Architecture(Classifier):
    """A model that builds its own network, and so loads from a checkpoint alone.

    With ``num_classes=None`` it has one output and trains as a `Regressor` does.
    """

    prefers_channels_last: ClassVar[bool] = False

    def __init__(
        self,
        network: nn.Module,
        input_shape: Sequence[int],
        num_classes: int | None,
        temperature: float,
        **options: Unpack[TrainingOptions],
    ) -> None:
        super().__init__(network, temperature=temperature, **options)
        self.example_input_array = torch.zeros(2, *input_shape)
        if num_classes is None:
            self.objective = SquaredError()

    @override
    def forward(self, x: Tensor) -> Tensor:
        # On a CPU, convolutions run about a fifth faster on images whose channels lie last in memory.
        if self.prefers_channels_last and x.is_cpu and x.ndim == 4 and not torch.compiler.is_exporting():
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)  # `memory_format=` would fail under `torch.vmap`
        return self.network(x)


def _check(options: TrainingOptions) -> None:
    known = TrainingOptions.__annotations__
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"Unknown argument {name!r}. Beside its own, a model takes: {', '.join(known)}.")
        if known[name] is float:
            number(name, value, zero=True)
        elif known[name] is int:
            whole_number(name, value)
        elif get_origin(known[name]) is Literal:
            one_of(name, value, get_args(known[name]))
    if options.get("schedule") == "cosine" and len(options.get("milestones", ())):
        raise ValueError('milestones belong to schedule="steps". Leave them out with schedule="cosine".')


def _cosine(steps: float) -> Callable[[int], float]:
    """The share of the initial learning rate at each step."""
    if not 0 <= steps < math.inf:
        raise ValueError('schedule="cosine" needs to know where the fit ends. Give the Trainer `max_steps`.')
    return lambda step: (1 + math.cos(math.pi * min(1, step / max(1, steps)))) / 2


def _plain(value: Any) -> Any:
    """Replace NumPy values and ``torch.Size`` by built-in ones, which load with ``weights_only=True``."""
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    if isinstance(value, tuple | list | range):
        return tuple(_plain(item) for item in value)
    return value
