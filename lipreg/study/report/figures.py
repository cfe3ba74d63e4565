"""The gains and the figures of both papers, drawn from any study's results at the width of a printed page."""

import math
from collections.abc import Iterator, Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from lipreg.norms import NORMS, order_label
from lipreg.study.scores import SCORES
from lipreg.study.tables import Tables, snapshot

STYLE = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # names are the user's text
}
# Two greys for the baselines, then Paul Tol's muted scheme and his orange, which colour-blind readers can tell apart.
COLORS = "#000000 #888888 #ddcc77 #88ccee #44aa99 #117733 #999933 #332288 #cc6677 #aa4499 #882255 #ee7733".split()  # noqa: SIM905
MARKERS = "ox^v<>sDPX*h"

Styles = Mapping[str, Mapping[str, Any]]


class Captioned(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def captioned_figures(results: Tables) -> Iterator[Captioned]:
    """Each figure for which there are results."""
    if not results.runs["selected"].any():
        return
    if results.gains["low"].notna().any():
        caption = "Each method's gain on test data, with its interval. Right of the line is better; green is clear."
        yield Captioned("gains", "Gains over the better baseline", caption, gains(results))
    caption = (
        "Sharma et al.'s six panels: mean and standard deviation over seeds, at the chosen strengths. (a) is the score "
        "and (f) the loss on test data. The others are lower for a simpler network: (b) the L2 term sums the squared "
        "weights; (c) DARC1 is the largest mean size of any one output; (d) LCNN is the mean squared length of the "
        "outputs; (e) Jacobian is the mean squared slope of the outputs against the inputs."
    )
    yield Captioned("complexity", "Performance and complexity", caption, complexity(results))
    if figure := strengths(results):
        caption = "After Gouk et al.'s Figure 1. A bound such as 0.5x is a share of each layer's unconstrained norm."
        yield Captioned("strengths", "Performance against strength", caption, figure)
    caption = (
        "After Gouk et al.'s Figure {}: means over seeds, at the chosen strengths. The thick lines are the baselines."
    )
    yield Captioned("norms", "Operator norm of each dense and convolution layer", caption.format(2), norms(results))
    yield Captioned("curves", "Learning curves", caption.format(3), curves(results))


def gains(results: Tables) -> Figure:
    """A panel of intervals for each score, at the lowest and the highest noise level."""
    levels, methods = _extreme_levels(results), results.gains["method"].unique().tolist()
    figure, axes = _grid(len(levels), len(results.scores), sharey=True, height=0.6 + 0.19 * len(methods))
    for row, noise in zip(axes, levels, strict=True):
        for axis, name in zip(row, results.scores, strict=True):
            score, level = SCORES[name], f", noise {noise:g}" if len(levels) > 1 else ""
            scale, unit = (100, " (points)") if score.is_share else (1, "")
            for gain in results.gains[
                (results.gains["noise"] == noise) & (results.gains["metric"] == f"test_{name}")
            ].itertuples():
                color = "#117733" if gain.clear else "0.55"
                place, width = methods.index(gain.method), scale * (gain.high - gain.gain)
                axis.errorbar(scale * gain.gain, place, xerr=width, color=color, marker="o")
            axis.axvline(0, color="black", linewidth=0.8)
            axis.set(title=score.heading.removesuffix(" error") + level, xlabel=f"Gain{unit}")
    axes[0, 0].set_yticks(range(len(methods)), methods)
    axes[0, 0].set_ylim(len(methods) - 0.5, -0.5)
    return figure


def complexity(results: Tables) -> Figure:
    """Six panels against noise, or against the method if there is one noise level."""
    runs, styles = results.runs[results.runs["selected"]], _styles(results)
    name, scale = _score(results)
    panels = {
        f"Test {name}": scale * runs[f"test_{results.score}"],
        "log\N{SUBSCRIPT TWO} of the L2 term": np.log2(runs["l2"]),
        "DARC1": runs["darc1"],
        "LCNN": runs["lcnn"],
        "Jacobian": runs["jacobian"],
        "Test loss": runs["test_loss"],
    }
    levels = sorted(set(runs["noise"]))
    figure, axes = _grid(2, 3, sharey=len(levels) == 1)
    for axis, letter, (title, values) in zip(axes.flat, "abcdef", panels.items(), strict=True):
        axis.set_title(f"({letter}) {title}")
        spread = values.groupby([runs["method"], runs["noise"]]).agg(["mean", "std"])
        for method, style in styles.items():
            points = spread.loc[method]
            if len(levels) > 1:
                axis.errorbar(points.index, points["mean"], points["std"], elinewidth=0.6, **style)
            else:
                axis.errorbar(points["mean"], [method], xerr=points["std"], **style)
        if len(levels) > 1:
            axis.set_xlabel("Noise")
            axis.set_xticks(levels[:: math.ceil(len(levels) / 7)])
        if title in ("DARC1", "LCNN", "Jacobian"):
            _log_if_wide(axis, "y" if len(levels) > 1 else "x", spread["mean"])
    if len(levels) > 1:
        _legend(figure, styles)
    else:
        axes[0, 0].invert_yaxis()
    return figure


def strengths(results: Tables) -> Figure | None:
    """Train and test score against strength, with a panel for each method that has several."""
    runs = results.runs.assign(position=[trial.candidate.strength for trial, _ in results.trials])
    runs = runs[runs["status"] == "finished"]
    methods = [(method, rows) for method, rows in runs.groupby("method", sort=False) if rows["strength"].nunique() > 1]
    if not methods:
        return None
    name, scale = _score(results)
    levels, columns = sorted(set(runs["noise"])), min(3, len(methods))
    colors = dict(zip(levels, colormaps["viridis"](np.linspace(0.1, 0.8, len(levels))), strict=True))
    lines = {"test": {"marker": "o"}, "train": {"marker": "o", "markerfacecolor": "white", "linestyle": "--"}}
    figure, axes = _grid(math.ceil(len(methods) / columns), columns, sharey=True)
    for axis, (method, rows) in zip(axes.flat, methods, strict=False):
        if rows["position"].isna().any():
            rows = rows.assign(position=pd.factorize(rows["strength"])[0])
            axis.tick_params("x", labelrotation=20)
        elif rows["position"].min() > 0:
            axis.set_xscale("log")
        for noise, level in rows.groupby("noise"):
            for split, line in lines.items():
                points = scale * level.groupby("position")[f"{split}_{results.score}"].agg(["mean", "std"])
                axis.errorbar(points.index, points["mean"], points["std"], elinewidth=0.6, color=colors[noise], **line)
        ticks = rows.drop_duplicates("position").sort_values("position")
        ticks = ticks[:: math.ceil(len(ticks) / (15 // columns))]
        axis.set_xticks(ticks["position"], ticks["strength"])
        axis.xaxis.set_minor_locator(NullLocator())
        axis.set_title(str(method))
    for axis in axes.flat[len(methods) :]:
        axis.remove()
    for axis in axes[:, 0]:
        axis.set_ylabel(name[0].upper() + name[1:])
    splits = {split.capitalize(): {"color": colors[levels[0]], **line} for split, line in lines.items()}
    _legend(figure, splits | {f"Noise {noise:g}": {"color": colors[noise]} for noise in levels if len(levels) > 1})
    return figure


def norms(results: Tables) -> Figure:
    """The three operator norms of each layer but BatchNorm, so that networks with and without it line up."""
    styles, levels = _styles(results), _extreme_levels(results)
    figure, axes = _grid(len(levels), 3)
    for row, noise in zip(axes, levels, strict=True):
        chosen = _chosen(results, noise)
        for axis, (norm, p) in zip(row, NORMS.items(), strict=True):
            means = {
                method: pd.DataFrame(
                    pd.Series(snapshot(trial, record)["norms"][norm]).drop(record["batch_norms"])
                    for trial, record in (results.trials[index] for index in runs.index)
                ).mean()
                for method, runs in chosen.items()
            }
            for method, mean in means.items():
                axis.plot(range(1, len(mean) + 1), mean, **styles[method])
            axis.set(title=f"{order_label(p)} norm, noise {noise:g}", xlabel="Layer")
            axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            _log_if_wide(axis, "y", pd.concat(means.values()))
    _legend(figure, styles)
    return figure


def curves(results: Tables) -> Figure:
    """Losses and validation score by epoch. Early stopping's curves end at its earliest stop."""
    styles, levels = _styles(results), _extreme_levels(results)
    name, scale = _score(results)
    panels = {
        "train/loss": "Training loss",
        "val/loss": "Validation loss",
        f"val/{results.score}": f"Validation {name}",
    }
    figure, axes = _grid(len(levels), 3)
    for row, noise in zip(axes, levels, strict=True):
        means = {method: results.mean_curves(runs) for method, runs in _chosen(results, noise).items()}
        for axis, (tag, title) in zip(row, panels.items(), strict=True):
            for method, by_tag in means.items():
                mean = by_tag[tag].dropna()
                axis.plot(mean * (1 if tag.endswith("loss") else scale), markevery=[-1], **styles[method])
            axis.set(title=f"{title}, noise {noise:g}", xlabel="Epoch")
            axis.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    _legend(figure, styles)
    return figure


def _chosen(results: Tables, noise: float) -> dict[str, pd.DataFrame]:
    """The chosen runs of each method that has any at this noise level."""
    methods = results.runs["method"].unique()
    return {method: runs for method in methods if not (runs := results.chosen(method, noise)).empty}


def _extreme_levels(results: Tables) -> list[float]:
    noise = results.runs.loc[results.runs["selected"], "noise"]
    return sorted({noise.min(), noise.max()})


def _score(results: Tables) -> tuple[str, float]:
    """The score's name, and the factor at which it is shown."""
    return ("accuracy (%)", 100) if results.score == "accuracy" else ("R²", 1)


def _styles(results: Tables) -> Styles:
    methods = results.runs.loc[results.runs["selected"], "method"].unique()
    colors = COLORS if len(methods) > 7 else [COLORS[i] for i in (0, 1, 8, 7, 4, 2, 9)]  # a few stay far apart
    in_front = {"linewidth": 2.2, "markersize": 5, "zorder": 3}  # or the lines of the other methods would cover them
    return {
        method: {"color": color, "marker": marker, **(in_front if method in results.baselines else {})}
        for method, color, marker in zip(methods, cycle(colors), cycle(MARKERS), strict=False)
    }


def _grid(rows: int, columns: int, sharey: bool = False, height: float | None = None) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(7.2, 0.5 + rows * (height or (2.0 if columns == 3 else 2.6))), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, sharey=sharey)


def _legend(figure: Figure, styles: Styles) -> None:
    handles = [Line2D([], [], **style) for style in styles.values()]
    widths = [len(name) + 9 for name in styles]  # in characters, with the line; about 125 fit side by side
    columns = len(widths) if sum(widths) <= 125 else max(1, 125 // max(widths))
    figure.legend(handles, list(styles), loc="outside lower center", ncols=columns)


def _log_if_wide(axis: Axes, side: str, values: pd.Series) -> None:
    if values.max() > 20 * values.min() > 0:
        axis.set(**{f"{side}scale": "log"})
        ticks = getattr(axis, f"{side}axis")
        ticks.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        ticks.set_major_locator(LogLocator(subs=(1, 3) if values.max() < 300 * values.min() else (1,)))
        ticks.set_minor_locator(NullLocator())
