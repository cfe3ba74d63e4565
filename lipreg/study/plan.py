"""Which runs a study needs."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

from lipreg.study.methods import Candidate, Method

SPLITS: tuple[Literal["train", "val", "test"], ...] = ("train", "val", "test")
MOST_TRIALS = 100_000
KEPT_SEED = 0  # whose model is kept: choosing among seeds would only pick the easiest validation split


def digest(value: Any) -> str:
    """A short name for plain data. The order of keys counts, as it does in a mapping of bounds."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Run:
    """One training, which several methods may share."""

    noise: float
    seed: int
    model_args: Mapping[str, Any]
    constraint: Mapping[str, Any]

    @cached_property
    def name(self) -> str:
        return f"{digest([self.noise, self.model_args, self.constraint])}-seed{self.seed}"

    @property
    def reference(self) -> "Run | None":
        """The run whose layer norms set this one's bounds, if they are fractions."""
        return replace(self, constraint={}) if "fraction" in self.constraint else None


class Trial(NamedTuple):
    """A line of ``runs.csv``: a method at one strength, noise level and seed."""

    method: str
    candidate: Candidate
    run: Run

    @property
    def stage(self) -> str:
        """The epoch of the run that counts, as its record names it."""
        return "best" if self.candidate.early_stopping else "last"

    @property
    def weights_name(self) -> str:
        return f"{self.run.name}-{self.stage}"


def check_size(methods: Sequence[Method], noise: Sequence[float], seeds: int) -> None:
    size = sum(len(method.candidates) for method in methods) * len(noise) * seeds
    if not 0 < size <= MOST_TRIALS:
        raise ValueError(f"a study holds at least one and at most {MOST_TRIALS:,} runs, and this one has {size:,}")


def trials(methods: Sequence[Method], noise: Sequence[float], seeds: int) -> Iterator[Trial]:
    for method, level in product(methods, noise):
        for candidate, seed in product(method.candidates, range(seeds)):
            yield Trial(method.name, candidate, Run(level, seed, candidate.model_args, candidate.constraint))


def waves(trials: Sequence[Trial]) -> tuple[list[Run], list[Run]]:
    """Each run once: those that can start at once, then those that wait for a reference."""
    runs = {run.name: run for trial in trials for run in (trial.run.reference, trial.run) if run}.values()
    return [run for run in runs if not run.reference], [run for run in runs if run.reference]
