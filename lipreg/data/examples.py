"""What every source is read into, before it is split, scaled and made noisy."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict

import numpy as np

if TYPE_CHECKING:
    from pandas import DataFrame

Table: TypeAlias = "str | os.PathLike[str] | DataFrame"
Task = Literal["classification", "regression"]
DECIMAL_MARKS = (".", ",", None)
HALF_TEST: Literal["half_test"] = "half_test"


class Notation(TypedDict, total=False):
    """How a column of text writes its numbers or dates. It is kept because a few new rows may not reveal that.

    Attributes:
        unit: The unit or currency, such as ``"kg"``, ``"%"`` or ``"$"``.
        dates: Whether it holds dates or times.
        day_first: Whether ``01/02/2024`` is in February, or None if no date showed it.
    """

    unit: str
    dates: bool
    day_first: bool | None


@dataclass(frozen=True, eq=False)
class Examples:
    """All rows of a source, with the publisher's test rows last.

    Attributes:
        x: An array of samples, or a table of float and category columns.
        y: Labels of any type, or a continuous target.
        scaling: ``"standard"`` gives each feature zero mean and unit deviation, ``"pixels"`` maps 0..255 to [-1, 1],
            and ``"digits"`` maps 0..16 to that range.
        ordinal: Whether a table's category is one number, rather than one 0/1 feature for each value.
        indicators: How many of an array's last features are 0/1 codes of categories.
        task: None if only the values of ``y`` can tell.
        num_classes: Set if ``y`` already holds class indices, of which some may not occur.
        test_rows: How many of the last rows are the publisher's test set.
        held_out: How many rows before those form the set's customary validation split.
        val_split: Where validation rows come from unless the user says: None means the held-out rows.
        augment: Whether training uses crops and flips unless the user says.
        decimal: The decimal mark that a table's text showed, or "".
        notations: How a table wrote each column of numbers or dates.
    """

    x: np.ndarray | DataFrame
    y: np.ndarray
    scaling: Literal["standard", "pixels", "digits", "none"] = "standard"
    ordinal: bool = False
    indicators: int = 0
    task: Task | None = None
    num_classes: int | None = None
    test_rows: int = 0
    held_out: int = 0
    val_split: float | Literal["half_test"] | None = 0.2
    augment: bool = False
    decimal: str = ""
    notations: dict[str, Notation] = field(default_factory=dict)


@dataclass(frozen=True)
class Columns:
    """How to read a user's table: see the arguments of the same names of `NoisyDataModule`."""

    target: str | None = None
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    decimal: str | None = None


def column_names(names: str | Sequence[str]) -> tuple[str, ...]:
    """Return a user's argument, which is one name or several, as a tuple of strings."""
    return (names,) if isinstance(names, str) else tuple(map(str, names))
