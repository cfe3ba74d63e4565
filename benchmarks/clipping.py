"""Whether the default, cheap l2 clipping keeps the gain of the exact one, which is `strict=True`.

The tasks are those of `benchmarks.gains`. Nothing is tuned here: the question is only whether the two kinds of
clipping agree.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.gains import plasticity, transformers


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clipping", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the rows whose names contain this")
    parser.add_argument("--data", default="mnist", help="a named data set")
    parser.add_argument("--data-dir", default="~/.cache/lipreg")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args(arguments)
    language = partial(transformers.train, "Adam", 0.03)
    new_tasks = partial(plasticity.train, "Adam", 0.003, x=plasticity.images(options.data, options.data_dir))
    tasks: dict[str, tuple[Callable[..., dict[str, float]], float, str]] = {
        "Held-out loss, width 64": (language, 2, "test_loss"),
        "Held-out loss, width 128": (partial(language, width=128), 2, "test_loss"),
        "Accuracy on the 16th task": (new_tasks, 4, "task_16"),
    }
    print(
        f"Mean (least to most) of {options.seeds} seeds\n\n| Task | None | Exact clip | Default clip |\n{'|---' * 4}|"
    )
    for name, (train, bound, score) in tasks.items():
        if options.only not in name:
            continue
        cells = []
        methods: list[dict[str, Any]] = [{}, {"bound": bound, "strict": True}, {"bound": bound}]
        for method in methods:
            values = []
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                values.append(train(steps=options.steps, **method)[score])
            cells.append(f"{statistics.mean(values):.4g} ({min(values):.4g} to {max(values):.4g})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
