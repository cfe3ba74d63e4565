"""Tell classes from a continuous target, and number the classes."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from lipreg.data.examples import Examples, Task

if TYPE_CHECKING:
    from pandas import Series

FEW_VALUES = 20
MAX_CLASSES = 100_000


def code_target(examples: Examples, task: Task | None) -> tuple[np.ndarray, list[Any] | None]:
    """Return class indices and the label of each index, or a float target and None."""
    y, task = examples.y, task or examples.task or _infer_task(examples)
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


def near_duplicates(names: Iterable[str]) -> list[str]:
    """Return the first few names that differ from another only in case, width or a closing full stop."""
    keys = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names}
    counts = Counter(keys.values())
    return sorted(name for name, key in keys.items() if counts[key] > 1)[:6]


def refuse_misspelt_labels(labels: Series) -> Series:
    """Return a table's text labels, unless a typo or a truncated file would become a class."""
    counts, last = labels.value_counts(), labels.iloc[-1]
    remedy = "Correct that, or add the target to categorical if they are different classes."
    if alike := near_duplicates(counts.index):
        raise ValueError(
            f"The target {labels.name!r} has labels that differ only in case or a full stop: {alike}. {remedy}"
        )
    if counts[last] == 1 and (whole := [label for label in counts.index[counts > 1] if label.startswith(last)]):
        raise ValueError(
            f"The last row's {labels.name!r} is {last!r}, which seems to be {whole[0]!r} cut off. {remedy}"
        )
    return labels


def _infer_task(examples: Examples) -> Task:
    """Text and a few whole numbers are classes. Many that repeat and count up from 0 or 1 could also be counts."""
    y = examples.y
    if y.dtype.kind not in "iuf":
        return "classification"
    values = np.unique(y)
    if (values != values.round()).any():
        return "regression"
    if len(values) <= FEW_VALUES:
        return "classification"
    if values[0] not in (0, 1) or values[-1] > 1.25 * len(values) or 2 * len(values) > len(y):
        return "regression"
    if isinstance(examples.x, np.ndarray) and y.dtype.kind != "f":
        return "classification"  # by torch's convention for integer arrays
    raise ValueError(
        f"The target's whole numbers from {values[0]:g} to {values[-1]:g} could be classes or amounts. "
        "Set task to 'classification' or 'regression'."
    )
