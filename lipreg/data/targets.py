"""Tell classes from a continuous target, and number the classes."""

from typing import Any

import numpy as np

from lipreg.data.examples import Examples, Task

FEW_VALUES = 20
MAX_CLASSES = 100_000


def code_target(examples: Examples, task: Task | None) -> tuple[np.ndarray, list[Any] | None]:
    """Return class indices and the label of each index, or a float target and None."""
    y, task = examples.y, task or examples.task or _infer_task(examples.y)
    if task == "regression":
        if y.dtype.kind not in "biuf":
            raise ValueError(f"task='regression' needs a numeric target, but it holds {str(y[0])!r}.")
        return y.astype(np.float64), None
    if examples.num_classes is not None:
        return y.astype(np.int64), list(range(examples.num_classes))
    labels, indices = np.unique(y, return_inverse=True)
    if len(labels) < 2:
        raise ValueError(f"Every row has the label {labels.tolist()[0]!r}. At least two classes are needed.")
    if len(labels) > min(MAX_CLASSES, max(FEW_VALUES, len(y) // 2)):
        raise ValueError(
            f"The target has {len(labels)} different labels in {len(y)} rows, such as {labels[:3].tolist()}: too many "
            "for classes. Check that it is the right column; a continuous target must hold plain numbers."
        )
    return indices.astype(np.int64), labels.tolist()


def _infer_task(y: np.ndarray) -> Task:
    """Whole numbers are classes if they are few, or count up from 0 or 1 without a gap, and repeat."""
    if y.dtype.kind not in "iuf":
        return "classification"
    values = np.unique(y)
    whole = bool((values == values.round()).all())
    numbered = values[0] in (0, 1) and int(values[-1]) - int(values[0]) == len(values) - 1
    is_class = whole and (len(values) <= FEW_VALUES or (numbered and 2 * len(values) <= len(y)))
    return "classification" if is_class else "regression"
