"""Tune each method with one seed, and repeat its best setting with others. For tasks that a `Study` cannot express."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from lipreg.files import write_whole

VERSION = 1
TUNING_SEED = 100  # no result is reported for it

Setting = Mapping[str, float]


@dataclass(frozen=True)
class Search:
    """Methods, each with the settings among which validation chooses.

    Attributes:
        train: Takes the method's name and, as keywords, a setting. Returns the run's scores.
        grids: The settings, by the method's name.
        select: The score that chooses. A loss is better low, and any other score high.
        apart: If given, each value of this argument has a choice of its own.
    """

    train: Callable[..., dict[str, float]]
    grids: Mapping[str, Sequence[Setting]]
    select: str
    apart: str | None = None
    seeds: int = 3

    def run(self, file: Path) -> pd.DataFrame:
        """Train what the CSV file lacks, and return its rows. ``selected`` marks the repetitions."""
        rows = _read(file)
        choices: dict[tuple[str, float | None], list[Setting]] = {}
        for method, grid in self.grids.items():
            for setting in grid:
                choices.setdefault((method, setting[self.apart] if self.apart else None), []).append(setting)

        def trial(method: str, setting: Setting, seed: int) -> dict[str, Any]:
            strength = ", ".join(f"{name} {value:g}" for name, value in setting.items())
            if (method, strength, seed) not in rows:
                torch.manual_seed(seed)
                start, key = time.process_time(), {"method": method, "strength": strength, "seed": seed}
                scores = self.train(method, **setting)
                rest = {"seconds": round(time.process_time() - start, 1), "format": VERSION}
                rows[method, strength, seed] = {**key, "selected": False, **setting, **scores, **rest}
                write_whole(file, pd.DataFrame(rows.values()).to_csv(index=False))
            return rows[method, strength, seed]

        used = []
        for (method, _), grid in tqdm(choices.items(), unit="choice"):
            tuning = [trial(method, setting, TUNING_SEED) for setting in grid]
            scores = pd.Series([row[self.select] for row in tuning]) * (-1 if self.select.endswith("loss") else 1)
            best = grid[int(scores.fillna(-torch.inf).argmax())]
            used += tuning + [trial(method, best, seed) | {"selected": True} for seed in range(self.seeds)]
        return pd.DataFrame(used)


def _read(file: Path) -> dict[tuple[str, str, int], dict[str, Any]]:
    if not file.exists():
        return {}
    table = pd.read_csv(file)
    if "format" not in table or (table["format"] != VERSION).any():
        raise ValueError(f"{file} is not a table of trials in format {VERSION}.")
    return {(row["method"], row["strength"], row["seed"]): row for row in table.to_dict("records")}
