"""What Sharma et al.'s two experiments share."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lipreg.study import Method, Results, dropout, penalty, spectral_normalization


def methods(l2: Sequence[float], weights: Sequence[float], rates: Sequence[float]) -> list[Method]:
    """The paper's six regularizers; a study adds the seventh method, none, by itself."""
    return [
        penalty("l2", *l2),
        *(penalty(name, *weights) for name in ("darc1", "lcnn", "jacobian")),
        dropout(*rates),
        spectral_normalization(iterations=1, conv="reshape"),
    ]


def panels(*studies: Results) -> str:
    """The six panels of the paper's figures as tables of method by noise level, averaged over the studies."""
    runs = pd.concat([results.runs for results in studies], ignore_index=True).query("selected")
    values = {
        "(a) test accuracy": 100 * runs["test_accuracy"],
        "(b) log2 of L2": np.log2(runs["l2"]),
        "(c) DARC1": runs["darc1"],
        "(d) LCNN": runs["lcnn"],
        "(e) Jacobian": runs["jacobian"],
        "(f) test loss": runs["test_loss"],
    }
    tables = [
        runs.assign(value=value).pivot_table("value", "method", "noise", sort=False).rename_axis(title)
        for title, value in values.items()
    ]
    return "\n\n".join(table.to_string(float_format="{:.3g}".format) for table in tables)
