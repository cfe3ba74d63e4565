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


def panel_tables(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The six panels of the paper's figures, each a table of the chosen runs' means by method and noise level."""
    runs = runs[runs["selected"]]
    values = {
        "(a) test accuracy": 100 * runs["test_accuracy"],
        "(b) log2 of L2": np.log2(runs["l2"]),
        "(c) DARC1": runs["darc1"],
        "(d) LCNN": runs["lcnn"],
        "(e) Jacobian": runs["jacobian"],
        "(f) test loss": runs["test_loss"],
    }
    return {
        title: runs.assign(value=value).pivot_table("value", "method", "noise", sort=False)
        for title, value in values.items()
    }


def panels(*studies: Results) -> str:
    """The six panels as text, averaged over the studies."""
    tables = panel_tables(pd.concat([results.runs for results in studies], ignore_index=True))
    return "\n\n".join(
        table.rename_axis(title).to_string(float_format="{:.3g}".format) for title, table in tables.items()
    )
