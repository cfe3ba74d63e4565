"""Time contenders in turns, so that each sees the same machine, and judge the ratio against a target.

Every module of this package that has a ``rows()`` generator of `Row` adds to the benchmark.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

Seconds = Mapping[str, float]
Contenders = Mapping[str, Callable[[], object]]

SHORTEST_TURN = 0.02  # seconds; faster calls are repeated, so that the clock's noise does not count


@dataclass(frozen=True)
class Target:
    """A figure computed from one round's timings, and the limit that its median should meet."""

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


@dataclass(frozen=True)
class Row:
    """One comparison.

    Attributes:
        work: The feature and the interface that it is called through.
        case: The model or data.
        contenders: Builds the callables to time, by name; one is named ``"lipreg"``. Called only if the row is run.
        targets: The figures to report.
        rounds: The least number of turns for each contender. Quick rows get more.
        warm_up: Whether to call each contender untimed first, and once more to measure its memory.
    """

    work: str
    case: str
    contenders: Callable[[], Contenders]
    targets: tuple[Target, ...]
    rounds: int = 5
    warm_up: bool = True


@dataclass(frozen=True)
class Timings:
    """Seconds per call in each round, and the peak of tensor memory that one call allocates, in bytes."""

    rounds: list[Seconds]
    memory: Mapping[str, int]

    def quartiles(self, figure: Callable[[Seconds], float]) -> list[float]:
        values = [figure(seconds) for seconds in self.rounds]
        return statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3


def measure(row: Row, budget: float) -> Timings:
    """Run the row's contenders in turns, in alternating order, for about ``budget`` seconds."""
    contenders = row.contenders()
    repeats = dict.fromkeys(contenders, 1)
    if row.warm_up:
        for name, call in contenders.items():
            call()
            repeats[name] = max(1, round(SHORTEST_TURN / _time(call, 1)))
    rounds: list[Seconds] = []
    order, deadline = list(contenders), time.perf_counter() + budget
    while len(rounds) < row.rounds or time.perf_counter() < deadline:
        rounds.append({name: _time(contenders[name], repeats[name]) for name in order})
        order.reverse()
    return Timings(rounds, {name: _peak_memory(call) for name, call in contenders.items() if row.warm_up})


def _time(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _peak_memory(call: Callable[[], object]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]  # type: ignore[union-attr]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0))
