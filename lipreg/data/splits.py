"""Which rows train, validate and test."""

from typing import Literal

import numpy as np

from lipreg.data.examples import HALF_TEST, Examples
from lipreg.data.seeding import Stream


def split_rows(
    examples: Examples,
    strata: np.ndarray,
    val_split: float | Literal["half_test"] | None,
    test_split: float,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the training, validation and test rows. Random splits keep the share of each stratum.

    The validation and test rows are shuffled, so that the first rows of each are a random sample of it.
    """
    generator = Stream.SPLIT.generator(seed)
    pool, test = np.split(np.arange(len(strata)), [len(strata) - examples.test_rows])
    size = len(pool)
    if not examples.test_rows:
        test, pool = _take(pool, strata, round(test_split * size), generator)

    if val_split is None and examples.held_out:
        pool, val = np.split(pool, [size - examples.held_out])
    else:
        val = pool[:0]
    val_split = examples.val_split if val_split is None else val_split
    if isinstance(val_split, str):
        assert val_split == HALF_TEST
        val, test = _take(test, strata, len(test) // 2, generator)
    elif val_split is not None:
        val, pool = _take(pool, strata, round(val_split * size), generator)

    if len(pool) < 2:
        raise ValueError(f"Of {len(strata)} rows, the split leaves {len(pool)} for training. At least 2 are needed.")
    return pool, generator.permutation(val), generator.permutation(test)


def subsample(rows: np.ndarray, strata: np.ndarray, limit: int | None, seed: int) -> np.ndarray:
    """Keep at most ``limit`` random rows, with the share of each stratum."""
    if limit is None or limit >= len(rows):
        return rows
    return _take(rows, strata, limit, Stream.SUBSAMPLE.generator(seed))[0]


def _take(
    rows: np.ndarray, strata: np.ndarray, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw ``count`` of ``rows`` evenly from the strata, however small; return them and the rest, both shuffled."""
    rows = generator.permutation(rows)
    by_stratum = np.argsort(strata[rows], kind="stable")
    sizes = np.bincount(strata[rows])
    rank = np.arange(len(rows)) - np.repeat(sizes.cumsum() - sizes, sizes)
    # Each stratum is spread evenly over (0, 1). A stratum of one row lies at 1/2, so a small draw leaves it behind.
    taken = np.zeros(len(rows), dtype=bool)
    taken[by_stratum[np.argsort((rank + 0.5) / np.repeat(sizes, sizes), kind="stable")[:count]]] = True
    return rows[taken], rows[~taken]
