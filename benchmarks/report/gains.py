"""What the runs of `benchmarks.gains` show."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.report.claims import Gain, Section, by_seed, cells, strengths, table, target

OURS = ("Jacobian", "Spectral norm", "Clipping l2")
CLAIMS = ("Claim", "Gain (95% interval)", "Verdict", "Target")


def transformers(runs: pd.DataFrame) -> Section:
    runs = runs[runs["selected"]]
    losses = runs.pivot_table("test_loss", "lr", "method", sort=False, dropna=False)
    rates = runs.pivot_table("val_loss", "lr", "method", sort=False).idxmin()
    best = by_seed(runs[runs["lr"] == runs["method"].map(rates)], "test_loss")
    rows = [
        [f"{lr:g}", *(f"{loss:.3f}{' (chosen)' if rates[method] == lr else ''}" for method, loss in row.items())]
        for lr, row in losses.iterrows()
    ]
    curves = runs.set_index(["method", "seed", "lr"])["test_loss"].sort_index()
    spans = pd.DataFrame(
        {
            method: {seed: _doublings(curves[method, seed], loss + 0.1) for seed, loss in best["AdamW"].items()}
            for method in best
        }
    )
    lower, wider = Gain.of(best["AdamW"] - best["Adam, clipped"]), Gain.of(spans["Adam, clipped"] - spans["AdamW"])
    muon = Gain.of(best["Muon"] - best["Adam, clipped"])
    claims = [
        ["Clipping lowers AdamW's best loss", *cells(lower, 3), f"0.05: {target(lower.mean >= 0.05)}"],
        [
            "More rates come within 0.1 of AdamW's best, in doublings of the rate",
            *cells(wider),
            f"1.6, a range three times as wide: {target(wider.mean >= math.log2(3))}",
        ],
        ["Adam with clipping has a lower best loss than Muon", *cells(muon, 3), ""],
    ]
    rows.append(
        [
            "Width of the range within 0.1 of AdamW's best, in doublings of the rate",
            *(f"{span:.1f}" for span in spans[losses.columns].mean()),
        ]
    )
    text = f"{table(['Rate', *losses], rows)}\n\n{table(CLAIMS, claims)}"
    return Section(text, lambda: _lines(losses, "learning rate", "held-out loss", xscale="log"))


def _doublings(losses: pd.Series, limit: float) -> float:
    """How many doublings of the rate have a loss within the limit, with straight lines between the rates tried."""
    tried = np.log2(losses.index.to_numpy())
    between = np.linspace(tried[0], tried[-1], 1000)
    return float((np.interp(between, tried, losses) <= limit).mean() * np.ptp(tried))


def plasticity(runs: pd.DataFrame) -> Section:
    runs = runs[runs["selected"]]
    curves = 100 * runs.groupby("method", sort=False)[list(runs.filter(regex=r"^task_"))].mean().T
    last = 100 * by_seed(runs, curves.index[-1])
    gains = {method: Gain.of(last["Clipping"] - last[method]) for method in last.drop(columns="Clipping")}
    rows = [
        [method, strengths(runs, method), f"{curve.iloc[0]:.1f}", f"{curve.iloc[-1]:.1f}", *cells(gains.get(method))]
        for method, curve in curves.items()
    ]
    least = min(gain.mean for gain in gains.values())
    heading = ["Method", "Chosen", "First task", "Last task", "Clipping's gain on the last", "Clipping"]
    text = f"{table(heading, rows)}\n\nThe target of 20 points over the best baseline is {target(least >= 20)}."
    curves.index = pd.RangeIndex(1, len(curves) + 1)
    return Section(text, lambda: _lines(curves, "task", "accuracy on the task (%)"))


def robustness(runs: pd.DataFrame) -> Section:
    """Each seed takes the most robust strength among those that lose no clean accuracy, both on validation data."""
    stopped = _best_stopped(runs)
    others = runs[runs["method"].isin(["Training with noise", *OURS])]
    keeps_up = others["val_accuracy"] >= others["seed"].map(stopped.set_index("seed")["val_accuracy"])
    # A method that always loses clean accuracy takes the strength that loses least.
    ranked = others.assign(rank=(1 + others["val_attacked_accuracy"]).where(keeps_up, others["val_accuracy"]))
    chosen = pd.concat([stopped, others.loc[ranked.groupby(["method", "seed"], sort=False)["rank"].idxmax()]])
    names = {"Clean": "test_accuracy", "Under noise": "test_noisy_accuracy", "Under attack": "test_attacked_accuracy"}
    scores = {name: 100 * by_seed(chosen, column) for name, column in names.items()}
    rows = [
        [method, strengths(chosen, method), *(f"{each[method].mean():.1f}" for each in scores.values())]
        for method in scores["Clean"]
    ]
    gains = {
        (method, baseline): {name: Gain.of(each[method] - each[baseline]) for name, each in scores.items()}
        for baseline in ("Early stopping", "Training with noise")
        for method in OURS
    }
    claims = [
        [f"{method}, over {baseline.lower()}", *(f"{gain.show()}: {gain.verdict}" for gain in each.values())]
        for (method, baseline), each in gains.items()
    ]
    leads = (gains[method, "Early stopping"] for method in OURS)
    met = any(each["Under attack"].mean >= 30 and each["Clean"].mean >= 0 for each in leads)
    parts = (
        table(["Method", "Chosen", *scores], rows),
        table(["Gain in points (95% interval)", *scores], claims),
        f"The target of 30 points over early stopping under attack, with no loss on clean data, is {target(met)}.",
    )
    return Section(
        "\n\n".join(parts), lambda: _bars(pd.DataFrame({name: each.mean() for name, each in scores.items()}))
    )


def wrong_labels(runs: pd.DataFrame) -> Section:
    chosen = runs[runs["selected"] & ~runs["method"].str.match("Early stopping|Tuned rate")]
    chosen = pd.concat([_best_stopped(runs), chosen])
    scores = 100 * by_seed(chosen, "test_accuracy")
    gains = {method: Gain.of(scores[method] - scores["Early stopping"]) for method in scores.columns[1:]}
    rows = [
        [method, strengths(chosen, method), f"{scores[method].mean():.1f}", *cells(gains.get(method))]
        for method in scores
    ]
    return Section(table(["Method", "Chosen", "Test accuracy", "Gain over early stopping", "Verdict"], rows))


def _best_stopped(runs: pd.DataFrame) -> pd.DataFrame:
    """For each seed, early stopping at the learning rate with the best clean accuracy on validation data."""
    tuned = runs[runs["method"].str.startswith("Tuned rate")]
    best = tuned.loc[tuned.groupby("seed")["val_accuracy"].idxmax()]
    return best.assign(method="Early stopping", strength="rate " + best["strength"].astype(str))


def _lines(values: pd.DataFrame, xlabel: str, ylabel: str, xscale: str = "linear") -> Figure:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for method, line in values.items():
        axes.plot(line, "o-", label=method, markersize=4)
    axes.set(xlabel=xlabel, ylabel=ylabel, xscale=xscale)
    axes.legend(frameon=False)
    return figure


def _bars(values: pd.DataFrame) -> Figure:
    """A panel for each column, and in it a bar for each row."""
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    colors = ["C0" if method in OURS else "silver" for method in values.index]
    for axes, (name, column) in zip(figure.subplots(1, values.shape[1], sharey=True), values.items(), strict=True):
        axes.bar_label(axes.barh(values.index, column, color=colors), fmt="%.1f", padding=2)
        axes.set(
            title=name, xlim=(0, 118), xticks=[0, 50, 100], xlabel="test accuracy (%)", ylim=(len(values) - 0.4, -0.6)
        )
        axes.spines[["top", "right"]].set_visible(False)
    return figure


SECTIONS: dict[str, Callable[[pd.DataFrame], Section]] = {
    f"gains-{function.__name__}": function for function in (transformers, plasticity, robustness, wrong_labels)
}
