"""Each method's gain over the better baseline, and whether it is more than chance."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from lipreg.study.scores import ATTACKED_ROWS, SCORES

if TYPE_CHECKING:
    import pandas as pd

CONFIDENCE = 0.95
COLUMNS = ["method", "noise", "metric", "gain", "low", "high", "baseline", "seeds", "clear"]


def paired_gains(
    chosen: "pd.DataFrame", baselines: list[str], scores: list[str], sample: dict[str, float]
) -> "pd.DataFrame":
    """A row for each noise level, score and method but the baselines.

    Args:
        chosen: The rows of ``runs.csv`` that validation chose.
        baselines: The names of the baselines. Gains are taken over the one with the better test score.
        scores: The main score, then the further ones.
        sample: The ``test_rows``, the ``overlap`` between seeds and the score of a ``guess``, from ``study.json``.
    """
    import pandas as pd

    contenders = len(chosen[~chosen["method"].isin(baselines)].drop_duplicates(["method", "noise"]))
    rows = []
    for noise, level in chosen.groupby("noise"):
        methods = [method for method in level["method"].unique() if method not in baselines]
        by_seed = level.pivot(index="seed", columns="method", values=[f"test_{name}" for name in scores]).astype(float)
        # A constant output withstands any attack and can be well calibrated, so only a method that has learned can win.
        leads = by_seed[f"test_{scores[0]}"] - sample["guess"]
        learned = {method: _interval(leads[method], scores[0], sample, contenders)[1] > 0 for method in methods}
        for name in scores:
            values = SCORES[name].sign * by_seed[f"test_{name}"]
            if (means := values.filter(baselines).mean().dropna()).empty:
                continue
            baseline = means[::-1].round(9).idxmax()  # in a tie, early stopping
            for method in methods:
                differences = values[method] - values[baseline]
                gain, low, high = _interval(differences, name, sample, contenders * len(scores))
                # If a method failed on some seeds, its mean over the others is biased upwards.
                clear = low > 0 and learned[method] and differences.count() == values[baseline].count()
                rows.append((method, noise, f"test_{name}", gain, low, high, baseline, differences.count(), clear))
    return pd.DataFrame(rows, columns=COLUMNS).astype({"clear": bool})


def _interval(by_seed: Any, score: str, sample: dict[str, float], comparisons: int) -> tuple[float, float, float]:
    """The mean of paired differences, and ends that hold for all comparisons at once (Bonferroni).

    The ``k`` seeds share rows, so the variance of their mean is ``1/k + overlap`` times their variance, not ``1/k``:
    the corrected resampled t-test of Nadeau and Bengio (2003).
    """
    from scipy import stats

    differences = by_seed.dropna().to_numpy()
    seeds = len(differences)
    if seeds < 2:
        return differences[0] if seeds else math.nan, math.nan, math.nan
    mean, tail = differences.mean(), (1 - CONFIDENCE) / 2 / comparisons
    width = stats.t.isf(tail, seeds - 1) * math.sqrt((1 / seeds + sample["overlap"]) * differences.var(ddof=1))
    if score.endswith("accuracy"):
        # Counts of rows can be equal on every seed by chance, so the binomial interval is the narrowest allowed.
        rows = min(sample["test_rows"], ATTACKED_ROWS if score == "attacked_accuracy" else math.inf)
        share = np.clip(abs(mean), 1 / rows, 0.5)
        width = max(width, stats.norm.isf(tail) * math.sqrt(share * (1 - share) / rows))
    return mean, mean - width, mean + width
