"""Log a model's layer norms and complexity measures from a Lightning Trainer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lipreg.callbacks.events import EventFiles, constraints_of
from lipreg.callbacks.measuring import Measurer, MonitorSettings
from lipreg.callbacks.sample import Source
from lipreg.internals.lightning import before_transfer, steps_logged
from lipreg.layers import Selectors, as_selectors


class ComplexityMonitor(Callback):
    """Log `complexity/<measure>` and `operator_norm_<l1|l2|linf>/<layer>`, without changing the training.

    In `fit` it measures at each validation and epoch end, on one fixed sample of the training data. In `validate`
    and `test` it measures once, on a sample of their data, and the tags begin with `val/` and `test/`.
    `ModelCheckpoint` and `EarlyStopping` can monitor any measure, and a TensorBoard logger also gets the dashboard.

    Args:
        module: The dotted name of the submodule to measure and to feed, such as `"critic"`. By default the
            LightningModule, or its only child with parameters if it has no `forward`.
        layers: The layers whose weights count, selected as for the constraints. By default all of the module's.
        unpack: Turns a batch into the module's input, or into `(input, labels)`, where the input may be a tuple or a
            dict of arguments. By default the module is fed as the first step feeds it.
        input_name: The argument of `forward` for which the Jacobian is taken, where several could be meant.
        samples: The most samples to use. By default 256, or fewer if they are large and the epoch is short. With 0
            only the weights are measured.
        every_n_epochs: Measure in every n-th epoch, and also at the first chance and at the end of training.

    Examples:
        >>> monitor = ComplexityMonitor(module="critic", unpack=lambda batch: batch["image"])
    """

    def __init__(
        self,
        *,
        module: str | None = None,
        layers: Selectors | None = None,
        unpack: Callable[[Any], Any] | None = None,
        input_name: str | None = None,
        samples: int | None = None,
        every_n_epochs: int = 1,
    ) -> None:
        selectors = None if layers is None else as_selectors(layers)
        self.settings = MonitorSettings(module, selectors, unpack, input_name, samples, every_n_epochs)
        self._measurer: Measurer | None = None
        self._events = EventFiles()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()
        first, *others = _monitors(trainer)
        # A run has one layout and one row of HParams, so its monitors write through one object.
        self._events = EventFiles() if self is first else first._events
        if stage == "fit" and self is first:
            self._events.begin(trainer, [each.settings.prefix(alone=not others) for each in (first, *others)])

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._measuring(trainer)  # a wrong `module` or `layers` fails now, not after an epoch

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._events.close_epoch(trainer)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._measuring(trainer).begin_step(batch)

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._measuring(trainer).end_step()

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.state.fn != "fit":
            self._measuring(trainer).begin_step(batch)

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end = on_train_batch_end

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # In the later hooks, `WeightAveraging` has swapped its average in, or not, by the order of the callbacks.
        is_training = trainer.state.fn == "fit" and not trainer.sanity_checking
        if is_training and self._measuring(trainer).is_due(trainer.current_epoch + 1):
            self._log(trainer, steps_logged(trainer))

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_test_epoch_end(trainer, pl_module)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._measuring(trainer).is_due(trainer.current_epoch + 1):
            self._log(trainer, steps_logged(trainer) - 1)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._measuring(trainer).stale:
            self._log(trainer, steps_logged(trainer) - 1)
        self._events.draw(trainer, self._measuring(trainer), steps_logged(trainer) - 1)
        if self is _monitors(trainer)[-1]:
            self._events.end(trainer)

    @override
    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, steps_logged(trainer))
        self._events.draw(trainer, self._measuring(trainer), steps_logged(trainer))

    def _measuring(self, trainer: Trainer) -> Measurer:
        """Made on first use, as `configure_model` may build the layers after `setup`."""
        if self._measurer is None:
            stage = "" if trainer.state.fn == "fit" else "test/" if trainer.testing else "val/"
            self._measurer = Measurer(self.settings, trainer.lightning_module, stage, len(_monitors(trainer)) == 1)
        return self._measurer

    def _release(self) -> None:
        if self._measurer:
            self._measurer.release()
        self._measurer = None

    def _log(self, trainer: Trainer, step: int) -> None:
        measurer, pl_module = self._measuring(trainer), trainer.lightning_module
        measurer.measure(_source(trainer))
        # Under DDP each rank has its own BatchNorm statistics, and callbacks must agree on what they monitor.
        measurer.totals, measurer.norms = trainer.strategy.broadcast((measurer.totals, measurer.norms))
        dtype = torch.float32 if pl_module.device.type == "mps" else torch.float64  # sums of squares can overflow
        metrics = measurer.norm_tags()
        if trainer.state.fn == "fit":  # `pl_module.log` on each tag would cost more than measuring does
            metrics |= measurer.totals
        else:  # `validate` and `test` return only what went through `pl_module.log`
            for tag, value in measurer.totals.items():
                pl_module.log(tag, torch.tensor(value, dtype=dtype, device=pl_module.device), sync_dist=True)
        trainer.callback_metrics.update(zip(metrics, torch.tensor(list(metrics.values()), dtype=dtype), strict=True))
        metrics |= measurer.bound_tags(constraints_of(trainer))
        for logger in trainer.loggers:
            logger.log_metrics(metrics | {"epoch": trainer.current_epoch}, step)
        self._events.note(metrics)


def _monitors(trainer: Any) -> list[ComplexityMonitor]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ComplexityMonitor)]


def _source(trainer: Trainer) -> Source:
    """The training data, or the first loader of `validate` or `test`."""
    loader: Any
    if trainer.state.fn == "fit":
        most = trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps > 0 else math.inf
        loader, batches = trainer.train_dataloader, min(trainer.num_training_batches, most)
    else:
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        loader = loaders[0] if isinstance(loaders, list | tuple) else loaders
        # An evaluation batch costs about a third of a training batch, having no backward pass.
        batches = sum(trainer.num_test_batches if trainer.testing else trainer.num_val_batches) / 3
    pl_module, precision = trainer.lightning_module, trainer.precision_plugin

    def prepare(batch: Any) -> Any:
        return trainer.strategy.batch_to_device(before_transfer(pl_module, precision.convert_input(batch)))

    batch_size = getattr(loader, "batch_size", None)
    return Source(loader, batch_size, batches, pl_module.device, prepare, precision.forward_context)
