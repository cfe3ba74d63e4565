"""Private names of Lightning that have no public equivalent. They serve the ``pytorch_lightning`` package too."""

import inspect
import traceback
from typing import Any

from torch import nn

RUNNING_HOOK_ATTRIBUTE = "_current_fx_name"


def steps_logged(trainer: Any) -> int:
    """The count by which Lightning places logged values. With several optimizers, ``global_step`` runs ahead of it."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logs_this_step(trainer: Any) -> bool:
    """Whether ``log_every_n_steps`` is due."""
    return trainer._logger_connector.should_update_logs


def running_hook(pl_module: Any) -> str | None:
    """The name of the hook that Lightning is in, such as ``"training_step"``."""
    return getattr(pl_module, RUNNING_HOOK_ATTRIBUTE)


def trainer_of(pl_module: Any) -> Any:
    """The module's Trainer, or ``None``, where the public property would raise."""
    return pl_module._trainer


def before_transfer(pl_module: Any, batch: Any) -> Any:
    """Run ``on_before_batch_transfer`` of the module or of its DataModule, whichever Lightning would."""
    return pl_module._on_before_batch_transfer(batch)


def logs_hyperparameters(owner: Any) -> bool:
    """Whether a module or DataModule asked for its saved hyperparameters to be logged."""
    return owner._log_hyperparams


def initial_hyperparameters(pl_module: Any) -> dict[str, Any]:
    """The hyperparameters as they were first saved. The public property returns a copy."""
    return pl_module._hparams_initial


def writes_hp_metric(logger: Any) -> bool:
    """A TensorBoard logger's ``default_hp_metric``."""
    return logger._default_hp_metric


def original_sampler(sampler: Any) -> Any:
    """The user's sampler, which distributed training wraps in one of Lightning's."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def averaged_model(callback: Any) -> nn.Module | None:
    """The copy of the model that ``WeightAveraging`` or ``StochasticWeightAveraging`` keeps, once it has one."""
    return callback._average_model


def is_redirected(module: nn.Module) -> bool:
    """Whether a call of the module would run a step method: under DDP, Lightning puts that in place of ``forward``."""
    return getattr(vars(module).get("forward"), "__name__", None) == "wrapped_forward"


def is_saving_checkpoint() -> bool:
    """Whether Lightning is collecting a checkpoint. It tells callbacks only afterwards or, for weights alone, never."""
    return any(frame.f_code.co_name == "dump_checkpoint" for frame, _ in traceback.walk_stack(inspect.currentframe()))
