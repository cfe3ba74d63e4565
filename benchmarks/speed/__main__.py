"""Print the speed table, as Markdown."""

import argparse
import importlib
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from benchmarks import speed
from benchmarks.speed.harness import Row, Seconds, mean, measure, seconds_per_call

TRAINING = ("constraints", "huggingface", "calls", "penalties", "monitor")
OTHERS = ("norms", "data", "imports", "study")


def describe(row: Row, rounds: list[Seconds]) -> Iterator[str]:
    """One line for each target of the row."""
    costs, late, unit = mean(rounds), mean(rounds[len(rounds) // 2 :]), 1e3 if row.meter is seconds_per_call else 1
    each = "; ".join(f"{name} {unit * cost:.4g}" for name, cost in sorted(costs.items()))
    for target in row.targets:
        show, figure = target.format.format, target.figure(costs)
        limits = {"at least": target.at_least, "at most": target.at_most}
        goal = ", ".join(f"{word} {show(limit)}" for word, limit in limits.items() if limit is not None)
        verdict = goal if target.is_met(figure) else f"{goal}: **missed**"
        yield f"| {row.case} | {target.label} | {show(figure)} | {show(target.figure(late))} | {verdict} | {each} |"
        each = ""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=speed.__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows whose 'work: case' this regex finds")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or mps")
    parser.add_argument("--all", action="store_true", help="also time exact norms, batches, the import and a study")
    parser.add_argument("--seconds", type=float, default=1.5, help="time to spend on a quick row")
    parser.add_argument("--rounds", type=int, help="the number of rounds, in place of each row's own")
    options = parser.parse_args(arguments)
    modules = [importlib.import_module(f"{speed.__name__}.{name}") for name in TRAINING + OTHERS * options.all]
    rows = [row for module in modules for row in module.rows()]
    if not (rows := [row for row in rows if re.search(options.pattern, f"{row.work}: {row.case}", re.IGNORECASE)]):
        parser.error(f"no row matches {options.pattern!r}")
    if options.device != "cpu":
        torch.set_default_device(options.device)

    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    for work in dict.fromkeys(row.work for row in rows):
        print(f"\n### {work}\n\n| Case | Figure | All rounds | Second half | Target | ms or calls |\n{'|---' * 6}|")
        for row in rows:
            if row.work == work:
                rounds = measure(replace(row, rounds=options.rounds or row.rounds), options.seconds)
                print(*describe(row, rounds), sep="\n", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
