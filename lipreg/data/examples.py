"""What every source is read into, before it is split, scaled and made noisy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from pandas import DataFrame

Task = Literal["classification", "regression"]
HALF_TEST: Literal["half_test"] = "half_test"


@dataclass(frozen=True, eq=False)
class Examples:
    """All rows of a source, with the publisher's test rows last.

    Attributes:
        x: An array of samples, or a table of float and category columns.
        y: Labels of any type, or a continuous target.
        scaling: ``"standard"`` gives each feature zero mean and unit deviation, ``"pixels"`` maps 0..255 to [-1, 1].
        ordinal: Whether a table's category is one number, rather than one 0/1 feature for each value.
        task: None if only the values of ``y`` can tell.
        num_classes: Set if ``y`` already holds class indices, of which some may not occur.
        test_rows: How many of the last rows are the publisher's test set.
        held_out: How many rows before those are kept out of training by custom.
        val_split: Where validation rows come from unless the user says: None means the held-out rows.
        augment: Whether training uses crops and flips unless the user says.
        decimal: The decimal mark that a text table used, if it showed one.
    """

    x: np.ndarray | DataFrame
    y: np.ndarray
    scaling: Literal["standard", "pixels", "none"] = "standard"
    ordinal: bool = False
    task: Task | None = None
    num_classes: int | None = None
    test_rows: int = 0
    held_out: int = 0
    val_split: float | Literal["half_test"] | None = 0.2
    augment: bool = False
    decimal: str | None = None


@dataclass(frozen=True)
class Columns:
    """How to read a user's table: see the arguments of the same names of `NoisyDataModule`."""

    target: str | None = None
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    decimal: str | None = None
