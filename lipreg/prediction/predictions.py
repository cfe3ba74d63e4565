"""Predict new rows with a stored model."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch

from lipreg.checks import one_of
from lipreg.data.examples import DECIMAL_MARKS, column_names
from lipreg.files import csv_text, write_whole
from lipreg.prediction.stored import Builder, load_model

_FEATURES_AT_ONCE, _ROWS_AT_ONCE = 2**18, 1024  # with few features, the hidden layers set the memory


def predict(
    model: str | os.PathLike[str],
    rows: Any,
    *,
    keep: str | Sequence[str] = (),
    decimal: Literal[".", ","] | None = None,
    network: Builder | None = None,
) -> pd.DataFrame:
    """Predict new rows with a study's winner, or with a checkpoint of ``lipreg fit``, on the CPU.

    Args:
        model: The study's folder, or the checkpoint file.
        rows: For a model of a table, a table's file or a DataFrame, with the columns in any order and letter case.
            Otherwise an array of samples, or an ``.npz`` file that holds one as ``x``.
        keep: Columns of the table, such as an identifier, to copy to the front of the result.
        decimal: The table's decimal mark, where its numbers could be read either way.
        network: Builds the network from the input shape and the class count, if it could not be stored.

    Returns:
        One row for each new row, in their order: ``prediction``, which is a label or a value in the target's own
        units, and ``probability_<label>`` for each class. A DataFrame's index is kept.
    """
    keep = column_names(keep)
    one_of("decimal", decimal, DECIMAL_MARKS)
    stored = load_model(model, network)
    preprocessing = stored.preprocessing
    samples, kept = preprocessing.read(rows, decimal, keep)
    size = min(max(1, _FEATURES_AT_ONCE // math.prod(preprocessing.encoder.shape)), _ROWS_AT_ONCE)
    with torch.no_grad():
        parts = (samples[start : start + size] for start in range(0, len(samples), size))
        output = torch.cat([stored.forward(preprocessing.inputs(part)) for part in parts])
    result = pd.DataFrame({"prediction": preprocessing.decode(output)}, None if kept is None else kept.index)
    if not (finite := output.reshape(len(output), -1).isfinite().all(1).numpy()).all():
        raise ValueError(f"The model's output for row {result.index[finite.argmin()]} is not finite. Check its values.")
    if preprocessing.classes is not None:
        probabilities = (output / stored.temperature).softmax(1).numpy()
        names = [f"probability_{label}" for label in preprocessing.classes]
        result = pd.concat([result, pd.DataFrame(probabilities, result.index, names)], axis=1)
    if taken := [name for name in keep if name in result]:
        raise ValueError(f"keep names {taken[0]!r}, which the result has too. Rename the column.")
    result = pd.concat([kept, result], axis=1)
    has_index = isinstance(rows, pd.DataFrame) and len(rows) == len(result)  # a repeated header is no row
    return result.set_axis(rows.index) if has_index else result.reset_index(drop=True)


def write_predictions(
    model: str | os.PathLike[str], rows: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any
) -> pd.DataFrame:
    """Write the result of `predict`, which takes the ``options``, to the CSV file ``out``, and return it."""
    out = Path(out).expanduser()
    if out.suffix.lower() != ".csv":
        raise ValueError(f"The predictions are written as CSV, so the name {out.name!r} must end in .csv.")
    if out.resolve() == Path(rows).expanduser().resolve():
        raise ValueError(f"{out} holds the new rows. Write the predictions to another file.")
    result = predict(model, rows, **options)
    write_whole(out.resolve(), csv_text(result))
    return result
