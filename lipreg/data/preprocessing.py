"""What a model needs beside its weights: how rows become inputs, and how outputs become answers."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from lipreg.checks import one_of
from lipreg.data.arrays import read_samples
from lipreg.data.batches import as_input
from lipreg.data.examples import DECIMAL_MARKS, Examples
from lipreg.data.features import ArrayEncoder, Standardizer, TableEncoder
from lipreg.data.sources import TABLE_SUFFIXES, is_table


@dataclass(frozen=True)
class Preprocessing:
    """All that was learnt from the training rows before the model saw them. It holds none of the rows.

    Attributes:
        classes: The label of each class index, or None for a continuous target.
        target: The scale of a continuous target, otherwise None.
    """

    encoder: ArrayEncoder | TableEncoder
    classes: list[Any] | None
    target: Standardizer | None

    @classmethod
    def fit(
        cls, examples: Examples, train: np.ndarray, y: np.ndarray, classes: list[Any] | None, standardize: bool
    ) -> Self:
        """Learn from the rows numbered ``train``. ``y`` is the coded target of all rows."""
        scaling = "none" if examples.scaling == "standard" and not standardize else examples.scaling
        rows = examples.x.take(train, axis=0)
        encoder = (
            ArrayEncoder.fit(rows, scaling, examples.indicators)
            if isinstance(rows, np.ndarray)
            else TableEncoder.fit(rows, scaling, examples)
        )
        target = Standardizer.fit(y[train, None], scale=standardize, clip=False) if classes is None else None
        return cls(encoder, classes, target)

    def state(self) -> dict[str, Any]:
        """Return everything as built-in values."""
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fields, target = state["encoder"], state["target"]
        one_of("decimal", fields.get("decimal") or None, DECIMAL_MARKS)  # it becomes part of regular expressions
        kind = TableEncoder if "categories" in fields else ArrayEncoder
        fields = fields | {"standardize": fields["standardize"] and Standardizer(**fields["standardize"])}
        return cls(kind(**fields), state["classes"], target and Standardizer(**target))

    def read(self, rows: Any, decimal: str | None = None, keep: tuple[str, ...] = ()) -> tuple[Any, Any]:
        """Read new rows, given in the source's form. Return them for `inputs`, and a table's ``keep`` columns."""
        if isinstance(self.encoder, TableEncoder):
            from lipreg.data.tables import read_like

            if not is_table(rows):
                raise ValueError(f"The new rows must be a DataFrame or a file ending in {', '.join(TABLE_SUFFIXES)}.")
            return read_like(rows, self.encoder, decimal, keep)
        if keep or decimal:
            raise ValueError("keep and decimal describe a table, but the model was trained on arrays.")
        return read_samples(Path(rows).expanduser() if isinstance(rows, str | os.PathLike) else rows), None

    def inputs(self, rows: Any) -> Tensor:
        return as_input(self.encoder(rows), self.encoder.pixels)

    def decode(self, output: Tensor) -> list[Any]:
        """Turn the model's outputs into labels, or into values in the target's own units."""
        if self.classes is not None:
            return [self.classes[index] for index in output.argmax(1).tolist()]
        assert self.target is not None
        return self.target.invert(output.detach().cpu().double().numpy().ravel()).tolist()  # MPS has no float64
