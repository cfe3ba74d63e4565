"""`ComplexityMonitor` in Hugging Face's Trainer."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from transformers import PrinterCallback, ProgressCallback, TrainerCallback
from transformers.integrations import TensorBoardCallback

from lipreg.callbacks import dashboard
from lipreg.callbacks.constraint import ConstraintCallback
from lipreg.callbacks.measuring import Measurer
from lipreg.callbacks.monitor import ComplexityMonitor
from lipreg.callbacks.sample import Source
from lipreg.internals.transformers import TRAINING_LOOP, running_methods, running_trainer


class MonitorCallback(TrainerCallback):
    """Adds the monitor's values to ``state.log_history``, and gives them to everything that ``report_to`` names.

    In training it measures after each epoch and each evaluation, on one fixed sample of the training data. A call of
    ``evaluate`` measures on a sample of its own data, and returns the totals too, as ``eval_complexity/<measure>``.
    """

    def __init__(self, monitor: ComplexityMonitor) -> None:
        self.callback = monitor
        self._measurer: Measurer | None = None  # during training

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._measurer:  # an exception ended the last run, and no callback is told of that
            self._measurer.release()
        self._measurer = self._new_measurer(kwargs["model"], stage_prefix="")

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self._measurer is not None
        self._measurer.begin_step(batch=None)  # callbacks are not shown the batch

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        assert self._measurer is not None
        self._measurer.end_step()

    on_substep_end = on_step_end

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Takes the last measurement too: by ``on_train_end``, loggers have closed and the best model may be loaded."""
        measurer = self._measurer
        assert measurer is not None
        if measurer.is_due(math.ceil(state.epoch)) or (control.should_training_stop and measurer.stale):
            loader = kwargs["train_dataloader"]
            batches = state.max_steps * args.gradient_accumulation_steps / max(1, state.num_train_epochs)
            _log(measurer, _source(args, loader, args.train_batch_size, batches), kwargs)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if TRAINING_LOOP in running_methods(running_trainer()):  # `is_in_train` stays true after an exception
            self.on_epoch_end(args, state, control, **kwargs)
            return
        metrics = kwargs.pop("metrics")
        measurer, loader = self._new_measurer(kwargs["model"], stage_prefix="eval_"), kwargs["eval_dataloader"]
        _log(measurer, _source(args, loader, args.eval_batch_size, batches=0), kwargs)
        metrics |= measurer.totals

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        measurer, self._measurer = self._measurer, None
        trainer = running_trainer()
        assert measurer is not None
        measurer.release()
        for board in _callbacks(trainer, TensorBoardCallback):
            if state.is_world_process_zero and measurer.totals:
                _write_dashboard(board.logging_dir, trainer, measurer)

    def _new_measurer(self, model: Any, stage_prefix: str) -> Measurer:
        alone = len(_callbacks(running_trainer(), MonitorCallback)) == 1
        return Measurer(self.callback.settings, model, stage_prefix, alone)


def _callbacks(trainer: Any, kind: type) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, kind)]


def constraints_of(trainer: Any) -> list[ConstraintCallback]:
    """The constraints that `adapt` has put among the Trainer's callbacks."""
    adapted = (getattr(callback, "callback", None) for callback in trainer.callback_handler.callbacks)
    return [callback for callback in adapted if isinstance(callback, ConstraintCallback)]


def _source(args: Any, loader: Any, batch_size: int, batches: float) -> Source:
    """It needs no precision context: the Trainer has wrapped the model's ``forward`` in autocast."""
    return Source(loader, batch_size, batches, args.device, partial(move_data_to_device, device=args.device))


def _log(measurer: Measurer, source: Source, kwargs: Mapping[str, Any]) -> None:
    """Measure and log. `Trainer.log` would print every layer's norms, and cancel the Trainer's entry for this step."""
    trainer = running_trainer()
    state = trainer.state
    measurer.measure(source)
    logs = measurer.totals | measurer.norm_tags() | measurer.bound_tags(constraints_of(trainer))
    if state.epoch is not None:
        logs["epoch"] = state.epoch
    state.log_history.append(logs | {"step": state.global_step})
    for callback in trainer.callback_handler.callbacks:
        if not isinstance(callback, PrinterCallback | ProgressCallback):
            callback.on_log(trainer.args, state, trainer.control, logs=dict(logs), **kwargs)


def _write_dashboard(folder: str, trainer: Any, measurer: Measurer) -> None:
    """The Trainer's own writer puts ``train/`` before each tag, and turns ``eval_`` into ``eval/``."""
    from torch.utils.tensorboard import SummaryWriter

    # `train_loss` is one point, the mean of the whole run, so no chart draws it.
    tags = dict.fromkeys(tag for entry in trainer.state.log_history for tag in entry if tag != "train_loss")
    layout = dashboard.layout(tags, "step", prefix="(train/(?!train_loss)|(?=eval/))")
    figure = dashboard.norms_figure(measurer.norms, measurer.bounds(constraints_of(trainer)))
    with SummaryWriter(folder) as writer:
        writer.add_custom_scalars(layout)
        writer.add_figure(f"train/{measurer.prefix}norm_by_layer", figure, trainer.state.global_step, close=False)
