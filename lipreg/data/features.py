"""Turn raw rows into the model's inputs, with statistics from the training rows alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lipreg.data.memory import require_memory

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_CATEGORIES = 100


class Standardizer:
    """Gives each column zero mean and unit deviation, and a missing value the mean. A constant column becomes zero.

    With ``scale=False`` it only fills missing values. A column that is constant in training has no known unit, so with
    ``clip`` any other value in it counts as one deviation at most.
    """

    def __init__(self, train: np.ndarray, scale: bool = True, clip: bool = True) -> None:
        known = ~np.isnan(train)
        count = np.maximum(known.sum(0), 1)
        self.mean = train.sum(0, dtype=np.float64, where=known) / count
        squares = train - self.mean
        std = np.sqrt(np.square(squares, out=squares).sum(0, where=known) / count)
        varies = std > 1e-11 * np.abs(self.mean)  # below that, it is the mean's rounding error
        self.std = np.where(varies, std, 1.0)
        self.clipped = np.flatnonzero(~varies & clip)
        self.scale = scale

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = np.where(np.isnan(x), self.mean, x)
        if self.scale:
            x -= self.mean
            x /= self.std
            x[..., self.clipped] = x[..., self.clipped].clip(-1, 1)
        return np.ascontiguousarray(x, dtype=np.float32)

    def invert(self, x: np.ndarray) -> np.ndarray:
        return x * self.std + self.mean if self.scale else x


class ArrayEncoder:
    """Standardizes an array, or only converts it to the type in which it is stored."""

    names = None
    noisy = slice(None)  # the features that take noise

    def __init__(self, train: np.ndarray, scaling: str) -> None:
        self.shape: tuple[int, ...] = train.shape[1:]
        self.is_number = np.ones(self.shape, bool)
        self.pixels = scaling == "pixels"
        self.standardize = Standardizer(train) if scaling == "standard" else None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if x.shape[1:] != self.shape:
            raise ValueError(f"Each sample must have shape {self.shape}, got {x.shape[1:]}.")
        if self.standardize:
            return self.standardize(x)
        return np.ascontiguousarray(x, dtype=None if self.pixels else np.float32)


class TableEncoder:
    """Standardizes numeric columns, and follows them with one 0/1 feature for each category.

    A column's categories are its 100 most frequent training values. Any other value counts as missing, and sets none
    of the features. With ``ordinal=True`` a category is instead its number in alphabetical order, kept in its place.
    """

    pixels = False

    def __init__(self, train: DataFrame, scaling: str, ordinal: bool) -> None:
        self.categories = {}
        for name, column in train.select_dtypes("category").items():
            counts = column.value_counts(sort=False).sort_values(ascending=False, kind="stable").head(MAX_CATEGORIES)
            self.categories[name] = sorted(counts.index[counts > 0])
        self.one_hot = {} if ordinal else self.categories
        self.numeric = [name for name in train.columns if name not in self.one_hot]
        self.standardize = Standardizer(self._numbers(train), scale=scaling == "standard")
        self.names = [str(name) for name in self.numeric]
        self.names += [f"{name}={value}" for name, values in self.one_hot.items() for value in values]
        self.shape = (len(self.names),)
        self.noisy = slice(len(self.numeric))
        self.is_number = np.zeros(self.shape, bool)
        self.is_number[self.noisy] = [name not in self.categories for name in self.numeric]

    def __call__(self, table: DataFrame) -> np.ndarray:
        require_memory(4 * len(table) * len(self.names), "The table, with one feature for each category,")
        x = np.zeros((len(table), *self.shape), np.float32)
        offset = len(self.numeric)
        x[:, :offset] = self.standardize(self._numbers(table))
        for name, values in self.one_hot.items():
            codes = self._codes(table, name)
            rows = np.flatnonzero(~np.isnan(codes))
            x[rows, offset + codes[rows].astype(int)] = 1
            offset += len(values)
        return x

    def _numbers(self, table: DataFrame) -> np.ndarray:
        numbers = np.empty((len(self.numeric), len(table)))
        for row, name in zip(numbers, self.numeric, strict=True):
            row[:] = self._codes(table, name) if name in self.categories else table[name]
        return numbers.T

    def _codes(self, table: DataFrame, name: object) -> np.ndarray:
        codes = table[name].cat.set_categories(self.categories[name]).cat.codes.to_numpy()
        return np.where(codes < 0, np.nan, codes)
