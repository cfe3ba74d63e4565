"""Print the speed table, as Markdown."""

import argparse
import importlib
import logging
import os
import pkgutil
import re
import warnings
from collections.abc import Iterator, Sequence
from operator import itemgetter

import torch

from benchmarks import speed
from benchmarks.speed.harness import Row, Timings, measure


def all_rows() -> Iterator[Row]:
    for module in pkgutil.iter_modules(speed.__path__):
        if not module.name.startswith("_"):
            yield from getattr(importlib.import_module(f"{speed.__name__}.{module.name}"), "rows", tuple)()


def describe(row: Row, timings: Timings) -> Iterator[str]:
    """One line for each target of the row."""
    cost = "; ".join(
        f"{name} {1e3 * timings.quartiles(itemgetter(name))[1]:.4g}"
        + (f" ({timings.memory[name] / 2**20:.1f})" if name in timings.memory else "")
        for name in timings.rounds[0]
    )
    for target in row.targets:
        show = target.format.format
        low, median, high = timings.quartiles(target.figure)
        limits = {"at least": target.at_least, "at most": target.at_most}
        goal = ", ".join(f"{word} {show(limit)}" for word, limit in limits.items() if limit is not None)
        verdict = goal if target.is_met(median) else f"{goal}: **missed**"
        yield f"| {row.case} | {target.label} | {show(median)} ({show(low)} to {show(high)}) | {verdict} | {cost} |"
        cost = ""


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=speed.__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows whose 'work: case' this regex finds")
    parser.add_argument("--seconds", type=float, default=1.5, help="time to spend on a quick row")
    options = parser.parse_args(arguments)
    rows = [row for row in all_rows() if re.search(options.pattern, f"{row.work}: {row.case}", re.IGNORECASE)]
    if not rows:
        parser.error(f"no row matches {options.pattern!r}")

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for work in dict.fromkeys(row.work for row in rows):
        print(f"\n### {work}\n\n| Case | Figure | Median (quartiles) | Target | ms (peak MiB) |\n|---|---|---|---|---|")
        for row in rows:
            if row.work == work:
                print(*describe(row, measure(row, options.seconds)), sep="\n", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces each start and stop
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
