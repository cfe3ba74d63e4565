"""The command line that the papers' experiments share. Each declares its studies, one for each column of its table."""

import argparse
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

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


def main(
    description: str | None,
    studies: Studies,
    reduced: Studies | None = None,
    show: Callable[[Results], object] = str,
) -> dict[str, Results]:
    """Run the studies that the command line asks for, and print each.

    Args:
        description: The help text.
        studies: The paper's protocol, by column.
        reduced: A protocol that fits a small CPU, if the experiment has one.
        show: What to print of each study's results.
    """
    parser = argparse.ArgumentParser(description=description)
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", dest="size", action="store_const", const="quick", help="only check that it runs")
    if reduced:
        size.add_argument("--reduced", dest="size", action="store_const", const="reduced", help="as in docs/results.md")
    columns = list({**studies, **(reduced or {})})
    parser.add_argument("--only", nargs="+", choices=columns, help="run these columns alone")
    parser.add_argument("--data-dir", help="where the data sets are, or are downloaded to")
    parser.add_argument("--source", help="an .npz file to use in place of the paper's data set")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="the parent of the studies' folders")
    parser.add_argument("--workers", type=int, help="runs at once (default: as the cores, GPUs and memory allow)")
    parser.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    args = parser.parse_args()

    chosen = reduced if reduced and args.size == "reduced" else studies
    if missing := [name for name in args.only or () if name not in chosen]:
        parser.error(f"{missing[0]} has no reduced protocol: choose from {', '.join(chosen)}")
    results = {}
    for name in args.only or chosen:
        study = quick(chosen[name]) if args.size == "quick" else chosen[name]
        notes = ", ".join(filter(None, (args.size, args.source and Path(args.source).name)))
        study = replace(
            study,
            source=args.source or study.source,
            data_args={**study.data_args, **({"data_dir": args.data_dir} if args.data_dir else {})},
            title=f"{study.title} ({notes})" if notes else study.title,
            scores=study.scores or (),  # the papers report clean accuracy alone
            keep_model=False,
        )
        folder = args.out / "-".join(re.findall(r"[a-z0-9]+", study.title.lower()))
        results[name] = study.run(folder, workers=args.workers, ray=args.ray)
        print(f"\n{show(results[name])}\nReport: {folder / 'report.html'}\n", flush=True)
    return results
