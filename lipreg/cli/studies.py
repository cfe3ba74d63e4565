"""``lipreg demo`` and ``lipreg study``."""

import shlex
import sys
import warnings
from argparse import Namespace
from typing import Any

from lipreg.study import Study, default_methods

DATA_OPTIONS = ("target", "drop", "categorical", "decimal", "task", "data_dir", "max_train_rows", "batch_size")


def run(options: Namespace) -> int:
    """Run the study and print its results. The status is 1 if a run failed, or none finished."""
    study = demo() if options.command == "demo" else _from_options(options)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"lipreg: warning: {message}", file=sys.stderr)
        results = study.run(options.out, workers=options.workers, ray=options.ray)
    print(results, end="\n\n")
    print(f"Report:     {results.path / 'report.html'}")
    print(f"Every run:  {results.path / 'runs.csv'}")
    print(f"Dashboard:  tensorboard --logdir {shlex.quote(str(results.path / 'tensorboard'))}")
    return int("failed" in set(results.runs["status"]) or not results.runs["selected"].any())


def demo() -> Study:
    """Every method on handwritten digits, whose training split is under heavy noise."""
    return Study("digits", noise=[3.0], title="Digits under heavy noise")


def _from_options(options: Namespace) -> Study:
    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(options, name)) is not None}

    methods = default_methods(options.bounds)
    names = dict.fromkeys(options.methods or methods)
    if unknown := [name for name in names if name not in methods]:
        raise ValueError(f"unknown method {', '.join(unknown)}: choose from {', '.join(methods)}")
    if options.bounds and not any(name.startswith("projection") for name in names):
        raise ValueError("--bounds is for the projections, but --methods names none, such as projection-linf")
    return Study(
        options.source,
        data_args=given(*DATA_OPTIONS),
        methods=[methods[name] for name in names],
        model_args=given("hidden", "lr"),
        **given("noise", "seeds", "epochs", "model"),
    )
