"""What the runs of Gouk et al.'s tables show, beside the paper's figures."""

from collections.abc import Callable, Mapping
from functools import partial

import pandas as pd

from benchmarks import gouk_table2
from benchmarks.report.claims import Gain, Section, by_seed, cells, strengths, table


def accuracies(runs: pd.DataFrame, published: Mapping[str, float]) -> Section:
    chosen = runs[runs["selected"]]
    train, test = (100 * by_seed(chosen, f"{split}_accuracy") for split in ("train", "test"))
    rows = []
    for method in test:
        gain = None if method == "None" else Gain.of(test[method] - test["None"])
        ours = [f"{split[method].mean():.2f}" for split in (train, test)]
        paper = f"{100 * published[method]:.2f}" if method in published else ""
        rows.append([method, strengths(chosen, method), *ours, paper, *cells(gain, 2)])
    heading = ["Method", "Chosen", "Train", "Test", "Paper", "Gain over none (95% interval)", "Verdict"]
    return Section(table(heading, rows))


SECTIONS: dict[str, Callable[[pd.DataFrame], Section]] = {
    "gouk_table2-2K": partial(accuracies, published=gouk_table2.STUDIES["2K"].published),
}
