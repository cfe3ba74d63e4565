"""The constraints and the monitor in Hugging Face's Trainer. Only a call of `adapt` imports transformers."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from lipreg.callbacks.constraint import ConstraintCallback
    from lipreg.callbacks.monitor import ComplexityMonitor

__all__ = ["adapt"]


def adapt(callback: "ConstraintCallback | ComplexityMonitor") -> "TrainerCallback":
    """Turn a constraint or the monitor into a callback for ``transformers.Trainer``.

    Evaluations, checkpoints and the final model meet a constraint's bounds, in any order of the callbacks. Each
    checkpoint folder gets a file ``lipreg.pt``, from which a resumed run takes the constraint's state.

    Args:
        callback: A `LipschitzProjection`, a `SpectralNormalization` or a `ComplexityMonitor`.

    Returns:
        The Trainer's callback. It keeps the given one as ``.callback``, whose ``bounds`` fill as they do in Lightning.
    """
    from lipreg.callbacks.constraint import ConstraintCallback
    from lipreg.callbacks.monitor import ComplexityMonitor

    from .constraint import AdaptedConstraint
    from .monitor import MonitorCallback

    if isinstance(callback, ConstraintCallback):
        return AdaptedConstraint(callback)
    if isinstance(callback, ComplexityMonitor):
        return MonitorCallback(callback)
    raise TypeError(
        "adapt takes an instance of LipschitzProjection, SpectralNormalization or ComplexityMonitor, "
        f"got {callback!r}. For a penalty, add a term of lipreg.functional to the loss in the Trainer's `compute_loss`."
    )
