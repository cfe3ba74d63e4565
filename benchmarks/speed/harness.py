"""Time contenders in turns, so that each sees the same machine, and judge the ratio against a target.

Every module of this package that has a ``rows()`` generator of `Row` adds to the benchmark.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Seconds = Mapping[str, float]
Contenders = Mapping[str, Callable[[], object]]

SHORTEST_TURN = 0.02  # seconds; faster calls are repeated, so that the clock's noise does not count


@dataclass(frozen=True)
class Target:
    """A figure computed from the contenders' costs, and the limit that it should meet."""

    label: str
    figure: Callable[[Seconds], float]
    at_least: float | None = None
    at_most: float | None = None
    format: str = "{:.2f}x"

    def is_met(self, value: float) -> bool:
        return (self.at_least is None or value >= self.at_least) and (self.at_most is None or value <= self.at_most)


def faster(than: str, at_least: float | None = None) -> Target:
    """How many times faster lipreg is."""
    return Target(f"speed-up over {than}", lambda s: s[than] / s["lipreg"], at_least=at_least)


def multiple(of: str, at_most: float | None = None) -> Target:
    """How many times longer lipreg takes."""
    return Target(f"time / {of}", lambda s: s["lipreg"] / s[of], at_most=at_most)


def adds(to: str, at_most: float | None = None) -> Target:
    """The share that lipreg adds to a baseline which it includes."""
    return Target(f"added to {to}", lambda s: s["lipreg"] / s[to] - 1, at_most=at_most, format="{:.1%}")


def seconds_per_call(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


@dataclass(frozen=True)
class Row:
    """One comparison.

    Attributes:
        work: The feature.
        case: The model or data, and the interface.
        contenders: Builds the callables to time, by name. Called only if the row is run.
        targets: The figures to report.
        rounds: The number of turns for each contender. A quick row that warms up gets more.
        warm_up: Whether to call each contender untimed first.
        meter: Measures the cost of one call.
    """

    work: str
    case: str
    contenders: Callable[[], Contenders]
    targets: tuple[Target, ...]
    rounds: int = 5
    warm_up: bool = True
    meter: Callable[[Callable[[], object], int], float] = seconds_per_call


def measure(row: Row, budget: float) -> list[Seconds]:
    """Run the row's contenders in turns, and return each round's costs. The order changes from round to round."""
    contenders = row.contenders()
    repeats = dict.fromkeys(contenders, 1)
    if row.warm_up:
        for name, call in contenders.items():
            call()
            repeats[name] = max(1, round(SHORTEST_TURN / seconds_per_call(call, 1)))
    rounds: list[Seconds] = []
    order, deadline = list(contenders), time.perf_counter() + budget * row.warm_up
    while len(rounds) < row.rounds or time.perf_counter() < deadline:
        rounds.append({name: row.meter(contenders[name], repeats[name]) for name in order})
        random.Random(len(rounds)).shuffle(order)
    return rounds


def mean(rounds: list[Seconds]) -> Seconds:
    """Means and not medians, so that a rare, costly step counts in full."""
    return {name: statistics.fmean(each[name] for each in rounds) for name in rounds[0]}
