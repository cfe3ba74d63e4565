"""TensorBoard's event files, written from a run's record, so that a worker needs no disk."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from lipreg.callbacks.dashboard import layout
from lipreg.study.folder import Record
from lipreg.study.plan import SPLITS, Trial, digest
from lipreg.study.tables import snapshot


def slug(text: str) -> str:
    """A file name that recalls the text.

    >>> slug("../Dropout + Projection l-inf 0.5x")
    'dropout-projection-l-inf-0.5x'
    """
    return re.sub(r"[^a-z0-9.]+", "-", text.lower())[:60].strip(".-")


def write_events(path: Path, trials: Iterable[Trial], record: Record) -> None:
    """Give each trial of a run its curves by epoch, and a row in the HParams tab."""
    from torch.utils.tensorboard import SummaryWriter
    from torch.utils.tensorboard.summary import hparams

    for trial in trials if record["status"] == "finished" else ():
        method, strength, run, measured = trial.method, trial.candidate.label, trial.run, snapshot(trial, record)
        name = f"{slug(f'{method} {strength}')}-{digest([method, strength])[:4]}"  # two names can have one slug
        folder = path / "tensorboard" / name / f"noise{run.noise}-seed{run.seed}"
        shutil.rmtree(folder, ignore_errors=True)  # what a killed attempt left
        settings = {"method": method, "strength": strength, "noise": run.noise, "seed": run.seed}
        scores = {
            f"result/{key}": value for key, value in sorted(measured["metrics"].items()) if key.startswith(SPLITS)
        }
        with SummaryWriter(str(folder)) as writer:
            writer.add_custom_scalars(layout(record["history"], by="epoch"))
            for summary in hparams(settings, scores):
                writer.file_writer.add_summary(summary)
            for tag, value in scores.items():
                writer.add_scalar(tag, value, measured["epoch"])
            for tag, points in record["history"].items():
                for epoch, value in points:
                    if epoch <= measured["epoch"]:
                        writer.add_scalar(tag, value, epoch)
