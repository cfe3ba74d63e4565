"""Private names of Hugging Face's Trainer that have no public equivalent."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

TRAINING_LOOP = "_inner_training_loop"


def without_mixed_precision(model: Any) -> AbstractContextManager[Any]:
    """Give a model its own ``forward`` for a block. Accelerate, and so the Trainer, wraps that in autocast."""
    own = vars(model).get("_original_forward")
    return mock.patch.object(model, "forward", own) if own else nullcontext()


def running_trainer() -> Any:
    """The Trainer from within which a callback is being called. It passes its callbacks no reference to itself."""
    from transformers import Trainer  # an optional dependency, which the rest of this module does without

    for owner, _ in _method_calls():
        if isinstance(owner, Trainer):
            return owner
    raise RuntimeError("This callback works only within a transformers.Trainer.")


def running_methods(trainer: Any) -> dict[str, dict[str, Any]]:
    """The Trainer's methods that are on this thread's call stack, each with its arguments."""
    return {frame.f_code.co_name: frame.f_locals for owner, frame in _method_calls() if owner is trainer}


def resumed_checkpoint(trainer: Any) -> str | None:
    """The folder from which the running training was resumed. Callbacks are not told."""
    return running_methods(trainer)[TRAINING_LOOP]["resume_from_checkpoint"]


def checkpoint_folder(trainer: Any) -> Path:
    """Where the running training saves its present step. In a hyperparameter search, each trial has its own place."""
    run = trainer._get_output_dir(running_methods(trainer)[TRAINING_LOOP]["trial"])
    return Path(run, f"checkpoint-{trainer.state.global_step}")


def _method_calls() -> Iterator[tuple[object, FrameType]]:
    """The ``self`` and the frame of each method on this thread's call stack, the innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self"), frame
