"""What a study found: every run, the strengths that validation chose, and their test results."""

import os
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipreg.study.folder import Folder, Record
from lipreg.study.methods import Candidate, Method
from lipreg.study.plan import SPLITS, Trial, trials

if TYPE_CHECKING:
    import pandas as pd


def snapshot(trial: Trial, record: Record) -> dict[str, Any]:
    """What was measured on the weights that count for this trial. Empty unless its run finished."""
    return record.get("best" if trial.candidate.early_stopping else "last", {})


class Tables:
    """The records in a study's folder, finished or not, as tables.

    Attributes:
        path: The folder.
        manifest: The content of ``study.json``.
        score: ``"accuracy"``, or ``"r2"`` for a continuous target.
        trials: Each trial with its run's record, in the order of `runs`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = Folder(path)
        self.path: Path = folder.path
        self.manifest = folder.manifest()
        self.score: str = self.manifest["score"]
        settings, records = self.manifest["settings"], folder.records()
        methods = [Method(m["name"], tuple(Candidate(**c) for c in m["candidates"])) for m in settings["methods"]]
        self.trials: list[tuple[Trial, Record]] = [
            (trial, records.get(trial.run.name, {"status": "pending"}))
            for trial in trials(methods, settings["noise"], settings["seeds"])
        ]

    @cached_property
    def runs(self) -> "pd.DataFrame":
        """A row for each method, strength, noise level and seed: the content of ``runs.csv``.

        ``selected`` marks the strength with the best validation score, then loss. Each seed chooses on its own,
        because one seed's validation rows may be another's test rows.
        """
        import pandas as pd

        unknown = {f"{split}_{metric}": float("nan") for metric in (self.score, "loss") for split in SPLITS}
        runs = pd.DataFrame(
            {
                "method": trial.method,
                "strength": trial.candidate.label,
                "noise": trial.run.noise,
                "seed": trial.run.seed,
                "status": record["status"],
                "epoch": snapshot(trial, record).get("epoch"),
                **unknown,
                **dict(sorted(snapshot(trial, record).get("metrics", {}).items())),
            }
            for trial, record in self.trials
        ).astype({"epoch": "Int64"})
        ranked = runs[runs["status"] == "finished"].sort_values(
            [f"val_{self.score}", "val_loss"], ascending=[False, True]
        )
        runs.insert(5, "selected", runs.index.isin(ranked.drop_duplicates(["method", "noise", "seed"]).index))
        return runs.assign(
            run=[trial.run.name for trial, _ in self.trials],
            error=[record.get("error", "") for _, record in self.trials],
            seconds=[record.get("seconds") for _, record in self.trials],
        )

    def summary(self) -> "pd.DataFrame":
        """A row for each noise level and method: the mean and the standard deviation over seeds of its chosen runs."""
        import pandas as pd

        rows = []
        for noise, level in self.runs.groupby("noise"):
            for method, runs in level.groupby("method", sort=False):
                chosen = runs[runs["selected"]]
                scores = {split: chosen[f"{split}_{self.score}"] for split in SPLITS}
                rows.append(
                    {
                        "noise": noise,
                        "method": method,
                        "strength": _tally(chosen["strength"].tolist()),
                        "seeds": len(chosen),
                        **{split: values.mean() for split, values in scores.items()},
                        "test_std": scores["test"].std(),
                        "published": self.manifest["published"].get(method, float("nan")),
                    }
                )
        return pd.DataFrame(rows)

    def table(self) -> "pd.DataFrame":
        """The summary as text. A star marks the best validation score among the methods with the most seeds."""
        import pandas as pd

        def show(values: "pd.Series", prefix: str = "") -> "pd.Series":
            scale, digits = (100, 2) if self.score == "accuracy" else (1, 4)
            return values.map(lambda value: "" if pd.isna(value) else f"{prefix}{scale * value:.{digits}f}")

        summary = self.summary()
        # A method that lost some seeds has a mean over other splits, and only over its lucky runs.
        comparable = summary["val"].where(summary["seeds"] == summary.groupby("noise")["seeds"].transform("max"))
        is_best = comparable == comparable.groupby(summary["noise"]).transform("max")
        table = pd.DataFrame(
            {
                "Noise": summary["noise"].map("{:g}".format),
                "Method": summary["method"] + is_best.map({True: " *", False: ""}),
                "Chosen strength": summary["strength"],
                "Seeds": summary["seeds"].astype(str),
                "Train": show(summary["train"]),
                "Validation": show(summary["val"]),
                "Test": show(summary["test"]) + show(summary["test_std"], " +/- "),
            }
        )
        return table.assign(Paper=show(summary["published"])) if self.manifest["published"] else table

    @property
    def caption(self) -> str:
        """How to read the table."""
        score = "Accuracy in percent" if self.score == "accuracy" else "R-squared"
        return f"{score}: mean +/- standard deviation over seeds. * is the best on validation data."

    def problems(self) -> list[str]:
        """A line for each reason that kept runs from finishing."""
        runs = self.runs[self.runs["status"] != "finished"].drop_duplicates("run")
        counts = Counter(zip(runs["status"], runs["error"], strict=True))
        return [f"{count} {status}" + (error and f": {error}") for (status, error), count in counts.items()]


def _tally(labels: list[str]) -> str:
    """The labels that the seeds chose, the most frequent first.

    >>> _tally(["0.5x", "0.25x", "0.5x"]), _tally(["8", "8"])
    ('0.5x (2), 0.25x (1)', '8')
    """
    counts = Counter(labels).most_common()
    return counts[0][0] if len(counts) == 1 else ", ".join(f"{label} ({count})" for label, count in counts)
