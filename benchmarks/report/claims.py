"""Paired differences, their verdicts, and Markdown tables."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from scipy import stats


class Section(NamedTuple):
    """Markdown, and the function that draws its figure if it has one."""

    text: str
    figure: Callable[[], Figure] | None = None


class Gain(NamedTuple):
    """A mean over seeds, with the ends of its 95% interval. With one seed those are NaN."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, differences: pd.Series) -> "Gain":
        """Student's interval, from one paired difference for each seed."""
        mean, seeds = differences.mean(), differences.count()
        width = stats.t.ppf(0.975, seeds - 1) * differences.sem() if seeds > 1 else math.nan
        return cls(mean, mean - width, mean + width)

    def show(self, digits: int = 1) -> str:
        mean, low, high = (f"{value:+z.{digits}f}" for value in self)
        return mean if math.isnan(self.low) else f"{mean} ({low} to {high})"

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def verdict(self) -> str:
        if not self.is_clear:
            return "no clear difference"
        return "gains" if self.mean > 0 else "loses"


def cells(gain: Gain | None, digits: int = 1) -> list[str]:
    """A gain and its verdict, or two empty cells in the row that the others are compared with."""
    return [gain.show(digits), gain.verdict] if gain else ["", ""]


def by_seed(runs: pd.DataFrame, score: str) -> pd.DataFrame:
    """A row for each seed, and a column for each method in the order of the runs."""
    return runs.pivot_table(score, "seed", "method", sort=False)


def strengths(runs: pd.DataFrame, method: str) -> str:
    """The strengths that the method's runs have, each named once."""
    return "; ".join(runs.loc[runs["method"] == method, "strength"].dropna().astype(str).unique())


def target(met: bool) -> str:
    return "met" if met else "**missed**"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])
