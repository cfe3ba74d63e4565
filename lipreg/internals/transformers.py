"""Private names of Hugging Face's Trainer that have no public equivalent."""

import inspect
import traceback
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

TRAINING_LOOP = "_inner_training_loop"


def without_mixed_precision(model: Any) -> AbstractContextManager[Any]:
    """Give a model its own ``forward`` for a block. Accelerate, and so the Trainer, wraps that in autocast."""
    own = vars(model).get("_original_forward")
    return mock.patch.object(model, "forward", own) if own else nullcontext()


def running_methods(trainer: Any) -> dict[str, dict[str, Any]]:
    """The Trainer's methods that are on this thread's call stack, each with its arguments."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    methods = (frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",))
    return {frame.f_code.co_name: frame.f_locals for frame in methods if frame.f_locals.get("self") is trainer}


def resumed_checkpoint(trainer: Any) -> str | None:
    """The folder from which the running training was resumed. Callbacks are not told."""
    return running_methods(trainer)[TRAINING_LOOP]["resume_from_checkpoint"]


def checkpoint_folder(trainer: Any) -> Path:
    """Where the running training saves its present step. In a hyperparameter search, each trial has its own place."""
    run = trainer._get_output_dir(running_methods(trainer)[TRAINING_LOOP]["trial"])
    return Path(run, f"checkpoint-{trainer.state.global_step}")
