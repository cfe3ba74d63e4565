"""What the runs of Sharma et al.'s two studies show, and a measure for each of the paper's findings."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.report.claims import Gain, Section, table
from benchmarks.sharma import panel_tables

CASE = ["file", "seed", "noise"]  # the runs of one case differ only in their method and its strength
WIDE_PANELS = "(d) LCNN", "(e) Jacobian"  # their values span orders of magnitude
SETS = {"adult": "Adult", "cod_rna": "cod-rna", "covertype": "Covertype", "mnist": "MNIST"}


def shallow(runs: pd.DataFrame) -> Section:
    by_feature = runs["file"].str.endswith("_feature")
    # Noise by feature has one seed, so its interval is over the data sets.
    columns = {"Noise by class": (runs[~by_feature], "seed"), "Noise by feature": (runs[by_feature], "file")}
    return _section(runs[~by_feature], _data_sets(runs), _findings(columns))


def deep(runs: pd.DataFrame) -> Section:
    trained = 100 * runs[runs["selected"]].pivot_table("train_accuracy", "method", "noise", sort=False)
    return _section(runs, _by_noise("Training accuracy", trained))


def measures(runs: pd.DataFrame) -> dict[tuple[str, str], pd.Series]:
    """By the finding's number and a description, a value for each case that bears on it."""
    runs = runs[runs["status"] == "finished"].assign(gap=runs["train_accuracy"] - runs["test_accuracy"])
    papers = runs[runs["method"] != "Early stopping"]

    def chosen(score: str) -> pd.DataFrame:
        return runs[runs["selected"]].pivot_table(score, CASE, "method")

    def correlation(first: str, second: str) -> pd.Series:
        return papers.groupby(CASE)[[first, second]].corr("spearman")[first].xs(second, level=-1)

    accuracy = 100 * chosen("test_accuracy")
    noisy = accuracy.query("noise > 0")
    others = chosen("val_accuracy").drop(columns=["Spectral norm", "Early stopping"])
    best_other = accuracy.where(others.rank(axis=1, method="first", ascending=False) == 1).max(axis=1)
    size = {"L2": np.log2(chosen("l2")), "DARC1": np.log2(chosen("darc1")), "LCNN": np.log2(chosen("lcnn"))}

    found = {("1", f"Correlation of {name} with the train-test gap"): correlation(name.lower(), "gap") for name in size}
    for name in ("L2", "DARC1"):
        found["2", f"The {name} penalty lowers {name}, in halvings"] = size[name]["None"] - size[name][name]
    for name in ("L2", "DARC1"):
        mean = size[name].drop(columns="Early stopping").mean(axis=1)
        found["3", f"{name} rises from noise 0 to the lowest level, in doublings"] = _change(mean, 0, 1)
        found["3", f"{name} falls from there to noise 8, in halvings"] = -_change(mean, 1, -1)
    found["4", "Jacobian over none, under noise, in points"] = noisy["Jacobian"] - noisy["None"]
    found["4", "Jacobian over early stopping, under noise"] = noisy["Jacobian"] - noisy["Early stopping"]
    found["5", "Spectral norm over the best other method, under noise"] = noisy["Spectral norm"] - best_other
    found["5", "DARC1 over none, under noise"] = noisy["DARC1"] - noisy["None"]
    found["6", "Correlation of a low test loss with test accuracy"] = -correlation("test_loss", "test_accuracy")
    found["7", "Dropout over none, under noise"] = noisy["Dropout"] - noisy["None"]
    for name, values in size.items():
        found["7", f"Dropout lowers {name}, in halvings"] = values["None"] - values["Dropout"]
    found["8", "The lowest noise level over no noise, with no regularizer"] = _change(accuracy["None"], 0, 1)
    return found


def _section(runs: pd.DataFrame, *more_tables: str) -> Section:
    """Test accuracy by method and noise level, and the paper's six panels as the figure."""
    panels = panel_tables(runs)
    first = _by_noise("Test accuracy", panels["(a) test accuracy"])
    return Section("\n\n".join([first, *more_tables]), lambda: _draw(panels))


def _by_noise(title: str, values: pd.DataFrame) -> str:
    rows = [[str(method), *(f"{value:.1f}" for value in row)] for method, row in values.iterrows()]
    return table([f"{title} at noise level", *(f"{level:g}" for level in values)], rows)


def _data_sets(runs: pd.DataFrame) -> str:
    """Each data set without noise, and under both kinds at level 1."""
    chosen = runs[runs["selected"]].set_index(["file", "noise", "method"]).sort_index()
    shown = {
        "None: train": ("None", "train_accuracy"),
        "None: test": ("None", "test_accuracy"),
        "Early stopping: test": ("Early stopping", "test_accuracy"),
        "Jacobian: test": ("Jacobian", "test_accuracy"),
    }
    rows = []
    for name, title in SETS.items():
        for kind, suffix, level in (("none", "", 0), ("by class", "", 1), ("by feature", "_feature", 1)):
            case = chosen.loc[f"sharma_shallow-{name}{suffix}", level]
            rows.append([title, kind, *(f"{100 * np.mean(case.loc[cell]):.1f}" for cell in shown.values())])
    return table(["Data set", "Noise at level 1", *shown], rows)


def _findings(columns: Mapping[str, tuple[pd.DataFrame, str]]) -> str:
    """Each column is given by its runs, and by what its intervals are taken over."""
    cells = [{key: _cell(values, unit) for key, values in measures(runs).items()} for runs, unit in columns.values()]
    return table(["Finding", "Measure", *columns], [[*key, *(each[key] for each in cells)] for key in cells[0]])


def _change(values: pd.Series, start: int, end: int) -> pd.Series:
    """The change between two noise levels, which are given by their position in rising order."""
    levels = values.index.unique("noise").sort_values()
    later = values.xs(levels[end], level="noise", drop_level=False)
    return later - values.xs(levels[start], level="noise")


def _cell(values: pd.Series, unit: str) -> str:
    gain = Gain.of(values.dropna().groupby(unit).mean())
    return f"**{gain.show(2)}**" if gain.is_clear else gain.show(2)


def _draw(panels: dict[str, pd.DataFrame]) -> Figure:
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        axes.plot([f"{level:g}" for level in values], values.T, "o-", label=list(values.index), markersize=3)
        axes.set(title=title, xlabel="noise level", yscale="log" if title in WIDE_PANELS else "linear")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


SECTIONS: dict[str, Callable[[pd.DataFrame], Section]] = {"sharma_shallow-*": shallow, "sharma_deep-*": deep}
