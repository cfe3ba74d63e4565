"""Turn raw rows into the model's inputs, with statistics from the training rows alone.

Every field here is a built-in value, so that `Preprocessing` can be stored as it is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from lipreg.data.examples import Examples, Notation
from lipreg.data.memory import require_memory

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_CATEGORIES = 100


@dataclass(frozen=True)
class Standardizer:
    """Gives each column zero mean and unit deviation, and a missing value the mean. A constant column becomes zero.

    Attributes:
        clipped: The columns that are constant in training. They have no known unit, so any other value in them counts
            as one deviation at most.
        scale: If False, it only fills missing values.
    """

    mean: list[float]
    std: list[float]
    clipped: list[int]
    scale: bool

    @classmethod
    def fit(cls, train: np.ndarray, scale: bool = True, clip: bool = True) -> Self:
        known = ~np.isnan(train)
        count = np.maximum(known.sum(0), 1)
        mean = train.sum(0, dtype=np.float64, where=known) / count
        squares = train - mean
        std = np.sqrt(np.square(squares, out=squares).sum(0, where=known) / count)
        varies = std > 1e-11 * np.abs(mean)  # below that, it is the mean's rounding error
        return cls(mean.tolist(), np.where(varies, std, 1.0).tolist(), np.flatnonzero(~varies & clip).tolist(), scale)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = np.where(np.isnan(x), self.mean, x)
        if self.scale:
            x -= self.mean
            x /= self.std
            x[..., self.clipped] = x[..., self.clipped].clip(-1, 1)
        return np.ascontiguousarray(x, dtype=np.float32)

    def invert(self, x: np.ndarray) -> np.ndarray:
        return x * self.std + self.mean if self.scale else x


@dataclass(frozen=True)
class ArrayEncoder:
    """Standardizes an array, or only converts it to the type in which it is stored.

    Attributes:
        indicators: How many of the last features are 0/1 codes of categories.
    """

    shape: tuple[int, ...]
    pixels: bool
    indicators: int
    standardize: Standardizer | None
    names = None
    noisy = slice(None)  # the features that take noise

    @classmethod
    def fit(cls, train: np.ndarray, scaling: str, indicators: int) -> Self:
        standardize = Standardizer.fit(train) if scaling == "standard" else None
        if scaling == "digits":
            standardize = Standardizer([8.0], [8.0], clipped=[], scale=True)
        return cls(train.shape[1:], scaling == "pixels", indicators, standardize)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if x.shape[1:] != tuple(self.shape):
            raise ValueError(f"Each sample must have shape {tuple(self.shape)}, got {x.shape[1:]}.")
        if self.pixels and x.dtype != np.uint8 and not np.array_equal(x, x.round().clip(0, 255)):
            raise ValueError("The model was trained on pixels, so it needs whole numbers from 0 to 255.")
        if self.standardize:
            return self.standardize(x)
        return np.ascontiguousarray(x, dtype=None if self.pixels else np.float32)

    def numeric_features(self) -> np.ndarray:
        mask = np.ones(self.shape, bool)
        mask[len(mask) - self.indicators :] = False
        return mask


@dataclass(frozen=True)
class TableEncoder:
    """Standardizes numeric columns, and follows them with one 0/1 feature for each category.

    Attributes:
        numeric: The columns that become one feature each. A category column among them is ordinal: a value's feature
            is its number in alphabetical order.
        categories: Each category column's 100 most frequent training values. Any other value counts as missing.
        decimal: The decimal mark that the source's text showed, or "".
        notations: How the source wrote each column of numbers or dates.
    """

    numeric: list[str]
    categories: dict[str, list[str]]
    decimal: str
    notations: dict[str, Notation]
    standardize: Standardizer
    pixels = False

    @classmethod
    def fit(cls, train: DataFrame, scaling: str, source: Examples) -> Self:
        categories = {}
        for name, column in train.select_dtypes("category").items():
            counts = column.value_counts(sort=False).sort_values(ascending=False, kind="stable").head(MAX_CATEGORIES)
            categories[name] = sorted(counts.index[counts > 0])
        numeric = [name for name in train.columns if source.ordinal or name not in categories]
        standardize = Standardizer.fit(_numbers(train, numeric, categories), scale=scaling == "standard")
        return cls(numeric, categories, source.decimal, source.notations, standardize)

    @property
    def one_hot(self) -> dict[str, list[str]]:
        return {name: values for name, values in self.categories.items() if name not in self.numeric}

    @property
    def names(self) -> list[str]:
        return self.numeric + [f"{name}={value}" for name, values in self.one_hot.items() for value in values]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    @property
    def noisy(self) -> slice:
        return slice(len(self.numeric))

    def __call__(self, table: DataFrame) -> np.ndarray:
        require_memory(4 * len(table) * len(self.names), "The table, with one feature for each category,")
        x = np.zeros((len(table), *self.shape), np.float32)
        offset = len(self.numeric)
        x[:, :offset] = self.standardize(_numbers(table, self.numeric, self.categories))
        for name, values in self.one_hot.items():
            codes = _codes(table, name, values)
            rows = np.flatnonzero(~np.isnan(codes))
            x[rows, offset + codes[rows].astype(int)] = 1
            offset += len(values)
        return x

    def numeric_features(self) -> np.ndarray:
        mask = np.zeros(self.shape, bool)
        mask[self.noisy] = [name not in self.categories for name in self.numeric]
        return mask


def _numbers(table: DataFrame, names: list[str], categories: dict[str, list[str]]) -> np.ndarray:
    numbers = np.empty((len(names), len(table)))
    for row, name in zip(numbers, names, strict=True):
        row[:] = _codes(table, name, categories[name]) if name in categories else table[name]
    return numbers.T


def _codes(table: DataFrame, name: str, values: list[str]) -> np.ndarray:
    codes = table[name].cat.set_categories(values).cat.codes.to_numpy()
    return np.where(codes < 0, np.nan, codes)
