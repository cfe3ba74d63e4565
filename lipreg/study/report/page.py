"""``report.html``, which holds its own figures, and the same figures as PDF files."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jinja2
import matplotlib.style
import pandas as pd

from lipreg.files import write_whole
from lipreg.study.report.figures import STYLE, Captioned, captioned_figures
from lipreg.study.scores import SCORES, Score
from lipreg.study.tables import Tables


def write_page(results: Tables) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    stored = results.manifest["settings"]
    settings = {key: value for key, value in stored.items() if key not in ("data", "methods")}
    if not results.scores[1:]:
        del settings["test_noise"], settings["attack_radius"]
    page = environment.get_template("page.html").render(
        results=results,
        stored=stored,
        headings=[SCORES[name].heading for name in results.scores],
        details=("Train", "Validation", "Seeds"),
        levels=_levels(results),
        figures=list(_save_figures(results)),
        settings={key: _as_text(value) for key, value in {**results.manifest["about"], **settings}.items() if value},
    )
    write_whole(results.path / "report.html", page)


def _levels(results: Tables) -> dict[str, list[dict[str, Any]]]:
    """The rows of the table of each noise level, with a cell for each test score."""
    gains = {(gain.noise, gain.method, gain.metric): gain for gain in results.gains.itertuples()}
    levels = defaultdict(list)
    for text, row in zip(results.table().to_dict("records"), results.summary().itertuples(), strict=True):
        runs = results.chosen(row.method, row.noise)
        cells = [
            _cell(SCORES[name], runs[f"test_{name}"], gains.get((row.noise, row.method, f"test_{name}")))
            for name in results.scores
        ]
        levels[text["Noise"]].append({**text, "cells": cells, "is_baseline": row.method in results.baselines})
    return levels


def _cell(score: Score, by_seed: pd.Series, gain: Any) -> dict[str, Any]:
    spread = score.show(by_seed.std())
    cell: dict[str, Any] = {"mean": score.show(by_seed.mean()), "spread": spread and f" ± {spread}"}
    if gain:
        low, high = score.show(gain.low), score.show(gain.high)
        cell |= {"gain": score.show(gain.gain, "+"), "interval": low and f" ({low} to {high})", "is_clear": gain.clear}
    return cell


def _save_figures(results: Tables) -> Iterator[tuple[Captioned, str]]:
    """Write each figure as a PDF file, and yield it with its SVG in base64."""
    folder = results.path / "figures"
    with matplotlib.style.context(["default", STYLE]):
        for captioned in captioned_figures(results):
            captioned.figure.savefig(pdf := io.BytesIO(), format="pdf")
            write_whole(folder / f"{captioned.name}.pdf", pdf.getvalue())
            captioned.figure.set_layout_engine("none")  # laying out takes longer than drawing, and is done
            captioned.figure.savefig(svg := io.BytesIO(), format="svg")
            yield captioned, base64.b64encode(svg.getvalue()).decode()


def _as_text(value: object) -> str:
    """
    >>> _as_text({"hidden": [8, 8], "target": "kind"})
    'hidden: 8, 8; target: kind'
    """
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_as_text(item)}" for key, item in value.items())
    return ", ".join(map(_as_text, value)) if isinstance(value, list) else str(value)
