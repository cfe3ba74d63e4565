"""The command line that the papers' experiments share. Each declares its studies, one for each column of its table."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pandas as pd

from lipreg.files import write_whole
from lipreg.study import Results, Study

Studies = Mapping[str, Study]

QUICK_DATA = {"max_train_rows": 100, "max_eval_rows": 50}
QUICK_SIZES = {"hidden": (64, 64), "depth": 10, "width": 1}


def quick(study: Study) -> Study:
    """Shrink a study to a trial: one short epoch of a small network, at one strength and noise level."""
    return replace(
        study,
        data_args={**study.data_args, **QUICK_DATA},
        model_args={name: QUICK_SIZES.get(name, value) for name, value in study.model_args.items()},
        methods=[replace(method, candidates=method.candidates[-1:]) for method in study.methods],
        noise=study.noise[-1:],
        seeds=1,
        epochs=1,
    )


def parser(description: str | None, columns: Sequence[str], has_reduced: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", dest="size", action="store_const", const="quick", help="only check that it runs")
    if has_reduced:
        size.add_argument("--reduced", dest="size", action="store_const", const="reduced", help="as in docs/results.md")
    parser.add_argument("--only", nargs="+", choices=columns, help="run these columns alone")
    parser.add_argument("--data-dir", default="~/.cache/lipreg", help="where the data sets are, or are downloaded to")
    parser.add_argument("--source", help="an .npz file to use in place of the paper's data set")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="the parent of the studies' folders")
    parser.add_argument("--record", type=Path, metavar="DIR", help="also write the runs to DIR/<module>-<column>.csv")
    parser.add_argument("--workers", type=int, help="runs at once (default: as the cores, GPUs and memory allow)")
    parser.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    return parser


def folder(title: str, options: argparse.Namespace) -> Path:
    return options.out / "-".join(re.findall(r"[a-z0-9]+", _titled(title, options).lower()))


def run(study: Study, options: argparse.Namespace) -> Results:
    """Run the study as the options ask, after saying how long that will take."""
    out = folder(study.title, options)
    study = quick(study) if options.size == "quick" else study
    study = replace(
        study,
        source=options.source or study.source,
        data_args={**study.data_args, "data_dir": options.data_dir},
        title=_titled(study.title, options),
        scores=study.scores or (),  # the papers report clean accuracy alone
        keep_model=False,
    )
    if options.size != "quick" and not options.ray:
        left = timedelta(seconds=round(study.expected_seconds(out, workers=options.workers)))
        print(f"{study.title}: about {left} of training is left on this machine", flush=True)
    return study.run(out, workers=options.workers, ray=options.ray)


def record(runs: pd.DataFrame, name: str, options: argparse.Namespace) -> None:
    """Write the runs under this name, if the options ask for that."""
    if options.record:
        write_whole(options.record / f"{name}.csv", runs.to_csv(index=False, float_format="%.6g"))


def main(
    module: str,
    description: str | None,
    studies: Studies,
    reduced: Studies | None = None,
    show: Callable[[Results], object] = str,
) -> dict[str, Results]:
    """Run the studies that the command line asks for, and print each.

    Args:
        module: The experiment's file.
        description: The help text.
        studies: The paper's protocol, by column.
        reduced: A protocol that fits a small CPU, if the experiment has one.
        show: What to print of each study's results.
    """
    command_line = parser(description, list({**studies, **(reduced or {})}), bool(reduced))
    options = command_line.parse_args()
    chosen = reduced if reduced and options.size == "reduced" else studies
    if missing := [name for name in options.only or () if name not in chosen]:
        command_line.error(f"{missing[0]} is no column of this protocol: choose from {', '.join(chosen)}")
    results = {}
    for name in options.only or chosen:
        results[name] = run(chosen[name], options)
        record(results[name].runs, f"{Path(module).stem}-{name}", options)
        print(f"\n{show(results[name])}\nReport: {results[name].path / 'report.html'}\n", flush=True)
    return results


def _titled(title: str, options: argparse.Namespace) -> str:
    notes = ", ".join(filter(None, (options.size, options.source and Path(options.source).name)))
    return f"{title} ({notes})" if notes else title
