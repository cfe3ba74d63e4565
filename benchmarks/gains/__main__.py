"""Run the comparisons, and print what each shows."""

import argparse
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from benchmarks import experiment, gains
from benchmarks.gains import plasticity, studies, transformers
from benchmarks.gains.search import Search
from benchmarks.report.gains import SECTIONS
from lipreg.study import Study


def _searched(name: str, search: Search, options: argparse.Namespace) -> pd.DataFrame:
    if options.size == "quick":
        grids = {method: [grid[0], grid[-1]] for method, grid in search.grids.items()}
        search = replace(search, grids=grids, seeds=2)
    torch.set_num_threads(1)  # rounding depends on it
    return search.run(experiment.folder(f"Gains: {name}", options) / "trials.csv")


def _transformers(options: argparse.Namespace) -> pd.DataFrame:
    return _searched("transformers", transformers.search(2 if options.size else transformers.STEPS), options)


def _plasticity(options: argparse.Namespace) -> pd.DataFrame:
    x = plasticity.images(options.source or "mnist", options.data_dir)
    return _searched("plasticity", plasticity.search(x, 1 if options.size else plasticity.STEPS), options)


def _studied(study: Study, options: argparse.Namespace) -> pd.DataFrame:
    return experiment.run(study, options).runs


COLUMNS: dict[str, Callable[[argparse.Namespace], pd.DataFrame]] = {
    "transformers": _transformers,
    "plasticity": _plasticity,
    "robustness": partial(_studied, studies.ROBUSTNESS),
    "wrong_labels": partial(_studied, studies.WRONG_LABELS),
}


def main(arguments: Sequence[str] | None = None) -> None:
    options = experiment.parser(gains.__doc__, list(COLUMNS)).parse_args(arguments)
    for name in options.only or COLUMNS:
        runs = COLUMNS[name](options)
        experiment.record(runs, f"gains-{name}", options)
        print(f"\n{name}\n\n{SECTIONS[f'gains-{name}'](runs).text}\n", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
