"""A constraint in Hugging Face's Trainer: when to attach, settle and detach, and the file in each checkpoint."""

import io
import threading
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from transformers import TrainerCallback

from lipreg.callbacks.constraint import ConstraintCallback
from lipreg.constraints import Constraint
from lipreg.files import write_whole
from lipreg.internals.transformers import (
    TRAINING_LOOP,
    checkpoint_folder,
    resumed_checkpoint,
    running_methods,
    running_trainer,
)
from lipreg.layers import LocalHook

from .monitor import constraints_of

STATE_FILE = "lipreg.pt"
VERSION = 1

# No callback is told of an exception, so a run that one ended may still be attached to the model of a new Trainer.
_runs: "WeakSet[_Run]" = WeakSet()


class AdaptedConstraint(TrainerCallback):
    """Keeps a `Constraint` attached during ``train``.

    The weights are settled at the end of each epoch. For an evaluation or a checkpoint at any other time they are
    settled and then put back when the next step begins, so that the number of those does not change the training.
    """

    def __init__(self, callback: ConstraintCallback) -> None:
        self.callback = callback
        self._run: _Run | None = None

    def __reduce__(self) -> tuple[type, tuple[ConstraintCallback]]:
        """A copy is attached to nothing."""
        return AdaptedConstraint, (self.callback,)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _go_first(running_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = running_trainer()
        _check_supported(trainer)
        if self._run:
            self._run.abort()
        for run in list(_runs):
            run.clear_if_over()
        if folder := resumed_checkpoint(trainer):
            self._load(folder)
        _go_first(trainer)
        self._run = _Run(trainer, self.callback)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._running.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._running.end_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._running.settle()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _save(self._running.trainer)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self._load(state.best_model_checkpoint)
        self._running.finish()
        self._run = None

    @property
    def _running(self) -> "_Run":
        if self._run is None:
            raise RuntimeError("A constraint must be among the Trainer's callbacks before `train` is called.")
        return self._run

    def _load(self, folder: str) -> None:
        path, key = Path(folder, STATE_FILE), self.callback.state_key
        stored = torch.load(path, "cpu", weights_only=True) if path.exists() else {}
        if stored and stored["version"] > VERSION:
            raise ValueError(f"{path} has format {stored['version']}: it needs a newer release of lipreg.")
        if stored and key in stored["constraints"]:
            self.callback.load_state_dict(stored["constraints"][key])
        else:
            warnings.warn(
                f"The checkpoint {folder} has no state for {key}, so relative bounds and spectral normalization "
                "start afresh from its weights.",
                stacklevel=2,
            )


class _Run(TrainerCallback):
    """One call of ``train``. It is the Trainer's last callback, since any other may ask to evaluate or to save."""

    def __init__(self, trainer: Any, callback: ConstraintCallback) -> None:
        self.trainer, self._model, self._callback = trainer, trainer.model, callback
        self._constraint: Constraint = callback.attach(self._model, [trainer.optimizer])
        self._thread, self._trainer_state = threading.get_ident(), trainer.state  # each `train` makes a new state
        self._is_attached, self._needs_settling = True, False
        self._temporary_settling = ExitStack()  # closing it puts the unsettled weights back
        self._hooks = [
            self._model.register_forward_pre_hook(LocalHook(self._before_call)),
            self._model.register_state_dict_pre_hook(LocalHook(self._before_use)),
            self._model.register_load_state_dict_pre_hook(LocalHook(self._before_use)),
        ]
        self._jit_checkpoint = _BeforeJitCheckpoint(self)
        trainer.callback_handler.callbacks = [self._jit_checkpoint, *trainer.callback_handler.callbacks, self]
        _runs.add(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_evaluate or control.should_save:
            self._settle_until_next_step()

    on_log = on_step_end

    def begin_step(self) -> None:
        self._temporary_settling.close()
        self._needs_settling = False  # a weight must not change between the forward pass and its update

    def end_step(self) -> None:
        self._needs_settling = True

    def settle(self) -> None:
        self._temporary_settling.close()
        self._constraint.settle()
        self._needs_settling = False

    def finish(self) -> None:
        try:
            self.settle()
        finally:
            self._detach()
            self.clear_if_over()

    def clear_if_over(self) -> None:
        """If training has ended, remove the hooks. A ``state_dict`` hook cannot, as torch is iterating over them."""
        self._before_use()
        if not self._is_attached:
            for hook in self._hooks:
                hook.remove()
            _runs.discard(self)

    def abort(self) -> None:
        """Settle and detach after an exception."""
        if self._is_attached:
            try:
                self._temporary_settling.close()
                self._constraint.abort()
            finally:
                self._detach()

    def _settle_until_next_step(self) -> None:
        if self._needs_settling:
            self._temporary_settling.enter_context(self._constraint.settled())
            self._needs_settling = False

    def _before_call(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.clear_if_over()

    def _before_use(self, *_: object) -> None:
        """Find out from the call stack what no callback is told: that an exception has ended the training, or that
        some callback is evaluating or saving the model itself.
        """
        if not self._is_attached or threading.get_ident() != self._thread:
            return
        methods = running_methods(self.trainer)
        if TRAINING_LOOP not in methods or self.trainer.state is not self._trainer_state:
            self.abort()
        elif "evaluation_loop" in methods or ("save_model" in methods and self.trainer.args.world_size == 1):
            # Settling needs every rank, and `save_model` reads the weights on the first one alone.
            self._settle_until_next_step()

    def _detach(self) -> None:
        self._is_attached = False
        self._callback.detach(self._model)
        handler = self.trainer.callback_handler
        handler.callbacks = [each for each in handler.callbacks if each not in (self, self._jit_checkpoint)]


class _BeforeJitCheckpoint(TrainerCallback):
    """Settles and saves the state ahead of the checkpoint that ``enable_jit_checkpoint`` writes after a SIGTERM.

    That checkpoint calls no ``on_save``, and may come in any of these four hooks.
    """

    def __init__(self, run: _Run) -> None:
        self._run = run

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        managers = (getattr(each, "jit_manager", None) for each in self._run.trainer.callback_handler.callbacks)
        if any(manager and manager.is_checkpoint_requested for manager in managers):
            self._run.settle()
            _save(self._run.trainer)

    on_pre_optimizer_step = on_step_end = on_epoch_end = on_step_begin


def _save(trainer: Any) -> None:
    """Write the states of all the Trainer's constraints to one file in the present checkpoint's folder."""
    if trainer.args.should_save:
        states = {each.state_key: each.state_dict() for each in constraints_of(trainer)}
        torch.save({"version": VERSION, "constraints": states}, content := io.BytesIO())
        write_whole(checkpoint_folder(trainer) / STATE_FILE, content.getvalue())


def _go_first(trainer: Any) -> None:
    """Let every other callback see constrained weights. A new list is made, as the Trainer iterates over the old."""
    handler = trainer.callback_handler
    handler.callbacks = sorted(handler.callbacks, key=lambda each: not isinstance(each, AdaptedConstraint))


def _check_supported(trainer: Any) -> None:
    is_fsdp1 = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1
    if trainer.is_deepspeed_enabled:
        reason = "DeepSpeed: its master weights would overwrite the constrained ones. Use DDP"
    elif is_fsdp1 or trainer.is_fsdp_xla_enabled:
        reason = "FSDP1: it shows the optimizer flat shards, and a shard's norm is not the layer's. Use DDP"
    elif "lomo" in trainer.args.optim:
        reason = "LOMO: it updates the weights during backward, and never steps. Use another optimizer"
    elif "schedule_free" in trainer.args.optim:
        reason = "schedule-free optimizers: they evaluate other weights than they train. Use another optimizer"
    else:
        return
    raise ValueError(f"lipreg's constraints do not support {reason}.")
