"""TensorBoard's event files, written from the records, so that a worker needs no disk."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lipreg.callbacks.dashboard import layout, write_hparams
from lipreg.study.folder import Record
from lipreg.study.plan import SPLITS, Trial, digest
from lipreg.study.tables import Tables, snapshot

Curves = Mapping[str, Mapping[int, float]]

MOST_TICKED_RUNS = 40  # with more runs, TensorBoard's Scalars and Custom Scalars tabs start with none selected


def slug(text: str) -> str:
    """The text as a safe file name.

    >>> slug("../Dropout + Projection l-inf 0.5x")
    'dropout-projection-l-inf-0.5x'
    """
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())[:60].strip(".-")


def write_events(path: Path, trials: Iterable[Trial], record: Record) -> None:
    """Give each trial of a run its curves by epoch and a row in the HParams tab, under ``tensorboard/``."""
    for trial in trials if record["status"] == "finished" else ():
        method, strength, run, measured = trial.method, trial.candidate.label, trial.run, snapshot(trial, record)
        name = f"{slug(f'{method} {strength}')}-{digest([method, strength])[:4]}"  # two names can have one slug
        folder = path / "tensorboard" / name / f"noise{run.noise}-seed{run.seed}"
        shutil.rmtree(folder, ignore_errors=True)  # what a killed attempt left
        settings = {"method": method, "strength": strength, "noise": run.noise, "seed": run.seed}
        curves = {
            tag: {epoch: value for epoch, value in points if epoch <= measured["epoch"]}
            for tag, points in record["history"].items()
        }
        _write(folder, settings, measured["metrics"], curves)


def write_dashboard(results: Tables) -> None:
    """Make ``dashboard/`` anew: one line for each method and noise level, the mean over seeds of its chosen runs."""
    summary = results.summary().query("seeds > 0")
    if len(summary) > MOST_TICKED_RUNS:
        summary = summary[summary["noise"].isin(summary["noise"].agg(["min", "max"]))]
    with tempfile.TemporaryDirectory(prefix=".", dir=results.path) as scratch:
        (draft := Path(scratch, "dashboard")).mkdir()
        for number, row in enumerate(summary.itertuples(), 1):
            runs = results.chosen(row.method, row.noise)
            commonest = runs["strength"].value_counts(sort=False).idxmax()
            name = f"{row.method} {commonest and f'chosen {commonest}'}"
            level = f"-noise{row.noise:g}" if summary["noise"].nunique() > 1 else ""
            settings = {"method": row.method, "chosen strength": row.strength, "noise": row.noise, "seeds": row.seeds}
            scores = runs.select_dtypes("float").mean().dropna().to_dict()
            # One layer has different names under different methods, so its curves are not laid over each other.
            means = results.mean_curves(runs).filter(regex="^(?!operator_norm_|bound_)")
            curves = {tag: curve.dropna().to_dict() for tag, curve in means.items()}
            _write(draft / f"{number:02}-{slug(name)}{level}", settings, scores, curves)
        shutil.rmtree(results.path / "dashboard", ignore_errors=True)
        draft.rename(results.path / "dashboard")


def _write(folder: Path, settings: Mapping[str, Any], metrics: Mapping[str, float], curves: Curves) -> None:
    """Write one TensorBoard run. Its ``result/`` tags are single points for the HParams tab, and are in no chart."""
    from torch.utils.tensorboard import SummaryWriter

    scores = {f"result/{name}": value for name, value in sorted(metrics.items()) if name.startswith(SPLITS)}
    last_epoch = max((epoch for points in curves.values() for epoch in points), default=0)
    with SummaryWriter(str(folder)) as writer:
        writer.add_custom_scalars(layout([tag for tag, points in curves.items() if points], by="epoch"))
        write_hparams(writer, settings, scores)
        for tag, value in scores.items():
            writer.add_scalar(tag, value, last_epoch)
        for tag, points in curves.items():
            for epoch, value in points.items():
                writer.add_scalar(tag, value, epoch)
