"""The gains, in plain words."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from lipreg.study.scores import SCORES, Score

if TYPE_CHECKING:
    import pandas as pd

ENOUGH_SEEDS = 5  # with fewer, Student's t makes the intervals several times as wide


def verdict(gains: "pd.DataFrame") -> list[str]:
    """Say which gains are clear, in a sentence for each score and noise level, and which methods have none."""
    if gains.empty:
        return ["There is no verdict: no method has a finished run beside a baseline's."]
    if (seeds := gains["seeds"].max()) < 2:
        return [f"There is no verdict: one seed cannot tell a gain from chance. Use {ENOUGH_SEEDS} seeds or more."]
    levels_by_findings = defaultdict(list)
    for noise, level in gains.groupby("noise"):
        levels_by_findings[tuple(_findings(level))].append(f"{noise:g}")
    sentences = []
    for findings, levels in levels_by_findings.items():
        where = f"at noise {_listed(levels)}: " if gains["noise"].nunique() > 1 else ""
        sentences += [where + finding for finding in findings]
    winners = set(gains.loc[gains["clear"], "method"])
    if winners and (rest := [method for method in gains["method"].unique() if method not in winners]):
        sentences.append(f"nothing clear is gained by {_listed(rest, 'or')}")
    if seeds < ENOUGH_SEEDS:
        sentences.append(f"{seeds} seeds can show only a very large gain: use {ENOUGH_SEEDS} or more")
    return [f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences]


def _findings(level: "pd.DataFrame") -> list[str]:
    """What one noise level shows, the main score first. The scores on which nothing is gained share a sentence."""
    best = level.sort_values(["clear", "gain"], ascending=False).groupby("metric").head(1).sort_index()
    findings = [_gain(row, level) for row in best[best["clear"]].itertuples()]
    if not (unbeaten := best[~best["clear"]]).empty:
        baseline = in_words(unbeaten["baseline"].iloc[0]) if unbeaten["baseline"].nunique() == 1 else "both baselines"
        scores = _listed([_score(metric).phrase for metric in unbeaten["metric"]], "or")
        findings.insert(len(findings) if best["clear"].iloc[0] else 0, f"no method clearly beats {baseline} {scores}")
    return findings


def _gain(best: Any, level: "pd.DataFrame") -> str:
    """The largest clear gain on a score, what it clearly costs on others, and which other methods gain."""
    amount = _amount(best.metric, best.gain, best.low, best.high)
    text = f"{_score(best.metric).phrase}, {best.method} gains {amount} over {in_words(best.baseline)}"
    is_same = level["method"] == best.method
    losses = [
        f"{_amount(loss.metric, -loss.gain, -loss.high, -loss.low)} {_score(loss.metric).phrase}"
        for loss in level[is_same & (level["high"] < 0)].itertuples()
    ]
    if losses:
        text += f", but loses {_listed(losses)}"
    if others := level.loc[~is_same & level["clear"] & (level["metric"] == best.metric), "method"].tolist():
        text += f"; {_listed(others)} {'gains' if len(others) == 1 else 'gain'} too"
    return text


def in_words(method: str) -> str:
    """A method's name within a sentence."""
    return {"None": "the unregularized network", "Early stopping": "early stopping"}.get(method, method)


def _amount(metric: str, value: float, low: float, high: float) -> str:
    """
    >>> _amount("test_accuracy", 0.381, 0.312, 0.449), _amount("test_r2", 0.05, 0.01, 0.09)
    ('38.1 points (31.2 to 44.9)', '0.050 (0.010 to 0.090)')
    """
    if _score(metric).is_share:
        return f"{100 * value:.1f} points ({100 * low:.1f} to {100 * high:.1f})"
    return f"{value:.3f} ({low:.3f} to {high:.3f})"


def _score(metric: str) -> Score:
    return SCORES[metric.removeprefix("test_")]


def _listed(items: list[str], word: str = "and") -> str:
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else items[0]
