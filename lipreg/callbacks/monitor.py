"""Log a model's layer norms and complexity measures."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from typing_extensions import override

from lipreg.callbacks import dashboard
from lipreg.callbacks.sample import Unpack, as_pair, draw_batches, fixed_randomness
from lipreg.functional import Complexity, complexity
from lipreg.functional.outputs import Pair
from lipreg.functional.weights import select_layers
from lipreg.layers import Selectors, as_selectors


class ComplexityMonitor(Callback):
    """Log `complexity/<measure>` and `operator_norm_<l1|l2|linf>/<layer>`, without changing the training.

    In `fit` it measures after each validation and each epoch, on one fixed sample of the training data. In `validate`
    and `test` it measures once, on a sample of their data. `ModelCheckpoint` and `EarlyStopping` can monitor any tag,
    and a TensorBoard logger also gets the dashboard.

    Args:
        module: The dotted name of the submodule to measure and to feed, such as `"critic"`. By default the
            LightningModule, or its only child with parameters if it has no `forward`.
        layers: The layers whose weights count, selected as for the constraints. By default all of the module's.
        unpack: Turns a batch into the module's input, or into `(input, labels)`. By default a batch is that already.
        samples: The most samples to use. With 0 only the weights are measured.
        every_n_epochs: Measure in every n-th epoch, beside the first time and the end of training.

    Example:
        >>> monitor = ComplexityMonitor(module="critic", unpack=lambda batch: batch["image"])
    """

    def __init__(
        self,
        *,
        module: str | None = None,
        layers: Selectors | None = None,
        unpack: Unpack | None = None,
        samples: int = 256,
        every_n_epochs: int = 1,
    ) -> None:
        if not isinstance(module, str | None):
            raise TypeError(f"module is a submodule's name, such as 'critic', got a {type(module).__name__}.")
        if not (unpack is None or callable(unpack)):
            raise TypeError(f"unpack is a function of a batch, got {unpack!r}.")
        for name, value, least in (("samples", samples, 0), ("every_n_epochs", every_n_epochs, 1)):
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be a whole number, {least} or more, got {value!r}.")
        self.module, self.unpack, self.samples, self.every_n_epochs = module, unpack, samples, every_n_epochs
        self.layers = None if layers is None else as_selectors(layers)
        self._reset()

    def _reset(self) -> None:
        self._first_batch: list[Any] = []  # stands in for the sample where the data has no index
        self._sample: list[Pair] | None = None if self.samples else []  # None until drawn
        self._latest: Complexity | None = None
        self._stale = True  # whether training has moved on since then

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._reset()
        # TensorBoard keeps a run's first declaration, and Lightning is about to make one with only `hp_metric`.
        for logger in dashboard.tensorboard_loggers(trainer) if stage == "fit" else ():
            if logger._default_hp_metric:
                dashboard.declare_hparams(logger.experiment, trainer, pl_module, self._prefix(trainer))

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._reset()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        select_layers(pl_module, _submodule(pl_module, self.module), self.layers)  # fail now, not after an epoch

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._stale = True
        self._keep_first(batch)

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.state.fn != "fit":
            self._keep_first(batch)

    on_test_batch_start = on_validation_batch_start

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_test_epoch_end(trainer, pl_module)
        elif not trainer.sanity_checking and self._is_due(trainer):
            self._log(trainer, pl_module, _steps_done(trainer))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due(trainer):
            self._log(trainer, pl_module, _steps_done(trainer) - 1)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stale:
            self._log(trainer, pl_module, _steps_done(trainer) - 1)
        self._draw(trainer, _steps_done(trainer) - 1)
        for logger in dashboard.tensorboard_loggers(trainer):
            if not logger._default_hp_metric:  # last, so that a declaration of the user's own wins
                dashboard.declare_hparams(logger.experiment, trainer, pl_module, self._prefix(trainer))

    @override
    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, pl_module, _steps_done(trainer))
        self._draw(trainer, _steps_done(trainer))

    def _keep_first(self, batch: Any) -> None:
        if self._sample is None and not self._first_batch:
            self._first_batch = [tree_map_only(Tensor, Tensor.clone, batch)]  # the step may change it in place

    def _is_due(self, trainer: Trainer) -> bool:
        return self._stale and (self._latest is None or (trainer.current_epoch + 1) % self.every_n_epochs == 0)

    def _prefix(self, trainer: Trainer) -> str:
        """With several monitors, as in a GAN, each one's totals carry its module's name."""
        monitors = sum(isinstance(callback, ComplexityMonitor) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        return f"complexity/{self.module}/" if self.module and monitors > 1 else "complexity/"

    def _log(self, trainer: Trainer, pl_module: LightningModule, step: int) -> None:
        if self._latest is None:
            for logger in dashboard.tensorboard_loggers(trainer):
                logger.experiment.add_custom_scalars(dashboard.LAYOUT)
        # Under DDP each rank has its own BatchNorm statistics, and callbacks must agree on what they monitor.
        totals, norms = self._latest = trainer.strategy.broadcast(self._measure(trainer, pl_module))
        self._stale = False
        prefix = self._prefix(trainer)
        metrics = {f"operator_norm_{norm}/{name}": value for norm in norms for name, value in norms[norm].items()}
        for name, value in totals.items():
            if trainer.state.fn == "fit":  # where `log`, for this many tags, would cost more than the measuring
                metrics[prefix + name] = value
            else:  # among the results that `validate` and `test` return
                pl_module.log(prefix + name, value, sync_dist=True)
        trainer.callback_metrics.update(zip(metrics, torch.tensor(list(metrics.values())), strict=True))
        for logger in trainer.loggers:
            logger.log_metrics(metrics | {"epoch": trainer.current_epoch}, step)

    def _draw(self, trainer: Trainer, step: int) -> None:
        assert self._latest is not None
        for logger in dashboard.tensorboard_loggers(trainer):
            figure = dashboard.norms_figure(self._latest.norms, dashboard.constraint_bounds(trainer))
            logger.experiment.add_figure(f"{self._prefix(trainer)}norm_by_layer", figure, step, close=False)

    def _measure(self, trainer: Trainer, pl_module: LightningModule) -> Complexity:
        """Until the model has run on the sample, the way to feed it is a guess, which is allowed to fail."""
        part = _submodule(pl_module, self.module)

        def measure(sample: list[Pair]) -> Complexity:
            with fixed_randomness(pl_module.device), trainer.precision_plugin.forward_context():
                return complexity(pl_module, sample, module=part, layers=self.layers)

        if self._sample is not None:
            return measure(self._sample)
        try:
            batches = draw_batches(trainer, pl_module, self.samples) or self._first_batch
            sample = [as_pair(batch, self.unpack) for batch in batches]
            result = measure(sample)
        except Exception as error:
            if self.unpack:
                raise
            self._sample = []
            result = measure([])
            rank_zero_warn(
                f"ComplexityMonitor logs only the weight measures, because it could not feed the model "
                f"({type(error).__name__}: {error}). For the rest, name the network with `module=` and give `unpack=` "
                "a function from a batch to `(input, labels)`. `samples=0` turns this warning off."
            )
            return result
        if sample and "jacobian" not in result.totals:
            rank_zero_warn("ComplexityMonitor leaves out the Jacobian term: integer inputs have no Jacobian.")
        self._sample = sample or None  # just after resuming, a stream may not have given a batch yet
        return result


def _submodule(pl_module: LightningModule, name: str | None) -> nn.Module:
    children = {key: child for key, child in pl_module.named_children() if list(child.parameters())}
    if name is None:
        has_forward = type(pl_module).forward.__qualname__ != LightningModule.forward.__qualname__
        return pl_module if has_forward or len(children) != 1 else children.popitem()[1]
    try:
        return pl_module.get_submodule(name)
    except AttributeError:
        raise ValueError(f"There is no submodule {name!r}. Choose from {list(children)}, or one within them.") from None


def _steps_done(trainer: Trainer) -> int:
    """The count by which Lightning places logged values. With several optimizers, `global_step` runs ahead of it."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped
