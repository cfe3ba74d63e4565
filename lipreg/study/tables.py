"""What a study found: every run, the strengths that validation chose, and their test results."""

import math
import os
import shlex
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lipreg.prediction import MODEL_FILE
from lipreg.study.folder import CONFIG_FILE, Folder, Record
from lipreg.study.gains import paired_gains
from lipreg.study.methods import early_stopping, from_plain, unregularized
from lipreg.study.plan import KEPT_SEED, SPLITS, Trial, trials
from lipreg.study.scores import SCORES
from lipreg.study.verdict import in_words, verdict

if TYPE_CHECKING:
    import pandas as pd


def snapshot(trial: Trial, record: Record) -> dict[str, Any]:
    """What was measured on the weights that count for this trial. Empty unless its run finished."""
    return record.get(trial.stage, {})


class Tables:
    """The records in a study's folder, finished or not, as tables.

    Attributes:
        path: The folder.
        manifest: The content of ``study.json``.
        score: ``"accuracy"``, or ``"r2"`` for a continuous target.
        scores: That one, and the further scores that were measured on the test split.
        select: The score on which validation chooses.
        baselines: The names of the unregularized method and of early stopping.
        trials: Each trial with its run's record, in the order of `runs`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = Folder(path)
        self.path: Path = folder.path
        self.manifest = folder.manifest()
        self.score: str = self.manifest["score"]
        settings, records = self.manifest["settings"], folder.records()
        self.scores: list[str] = [self.score, *settings["scores"]]
        self.select: str = settings["select"]
        methods = from_plain(settings["methods"])
        plain = unregularized().candidates, early_stopping().candidates
        self.baselines: list[str] = [method.name for method in methods if method.candidates in plain]
        self.trials: list[tuple[Trial, Record]] = []
        for trial in trials(methods, settings["noise"], settings["seeds"]):
            record = records.get(trial.run.name, {"status": "pending"})
            lacks_stage = record["status"] == "finished" and trial.stage not in record  # in a study being extended
            self.trials.append((trial, {"status": "pending"} if lacks_stage else record))

    @cached_property
    def runs(self) -> "pd.DataFrame":
        """A row for each method, strength, noise level and seed: the content of ``runs.csv``.

        ``selected`` marks the strength that is best on validation in ``select``, then in loss. Each seed chooses on
        its own, because one seed's validation rows may be another's test rows.
        """
        import pandas as pd

        columns = [f"{split}_{metric}" for metric in (self.score, "loss") for split in SPLITS]
        unknown = dict.fromkeys([*columns, f"val_{self.select}", *(f"test_{name}" for name in self.scores)], math.nan)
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
        finished = runs[runs["status"] == "finished"]
        ranked = finished.assign(rank=self._rank(finished)).sort_values(["rank", "val_loss"])
        runs.insert(5, "selected", runs.index.isin(ranked.drop_duplicates(["method", "noise", "seed"]).index))
        return runs.assign(
            run=[trial.run.name for trial, _ in self.trials],
            error=[record.get("error", "") for _, record in self.trials],
            seconds=[record.get("seconds") for _, record in self.trials],
        )

    @cached_property
    def gains(self) -> "pd.DataFrame":
        """Each method's paired ``gain`` on test data over the better ``baseline``: the content of ``gains.csv``.

        All intervals from ``low`` to ``high`` hold at once with 95% confidence. A gain is ``clear`` if ``low`` is
        above zero, and the method has finished every seed and clearly beats guessing. A lower error is a gain.
        """
        return paired_gains(self.runs[self.runs["selected"]], self.baselines, self.scores, self.manifest["sample"])

    @property
    def verdict(self) -> list[str]:
        """What the gains show, in a few sentences."""
        return verdict(self.gains)

    def chosen(self, method: str, noise: float) -> "pd.DataFrame":
        """The rows of `runs` that validation chose for a method at one noise level: one for each finished seed."""
        runs = self.runs
        return runs[runs["selected"] & (runs["method"] == method) & (runs["noise"] == noise)]

    def mean_curves(self, runs: "pd.DataFrame") -> "pd.DataFrame":
        """Each logged tag by epoch, as the mean over these rows of `runs`, up to the earliest epoch that counts."""
        import pandas as pd

        histories = (self.trials[row][1]["history"] for row in runs.index)
        curves = pd.concat(pd.DataFrame({tag: dict(points) for tag, points in each.items()}) for each in histories)
        return curves.groupby(level=0).mean().loc[: runs["epoch"].min()]

    def summary(self) -> "pd.DataFrame":
        """A row for each noise level and method: means over seeds of its chosen runs, and ``test_std``.

        ``train``, ``val`` and ``test`` are the main score. ``rank`` is lowest for the best on validation in ``select``.
        """
        import pandas as pd

        rows = []
        for noise, level in self.runs.groupby("noise"):
            for method, runs in level.groupby("method", sort=False):
                chosen = runs[runs["selected"]]
                scores: dict[str, Any] = {split: chosen[f"{split}_{self.score}"] for split in SPLITS}
                rows.append(
                    {
                        "noise": noise,
                        "method": method,
                        "strength": _tally(chosen["strength"].tolist()),
                        "seeds": len(chosen),
                        **{split: values.mean() for split, values in scores.items()},
                        "test_std": scores["test"].std(),
                        **{name: chosen[f"test_{name}"].mean() for name in self.scores[1:]},
                        "rank": self._rank(chosen).mean(),
                        "published": self.manifest["published"].get(method, math.nan),
                    }
                )
        return pd.DataFrame(rows)

    def table(self) -> "pd.DataFrame":
        """The summary as text. A star marks the best validation score among the methods with the most seeds."""
        import pandas as pd

        def show(column: str, score: str = self.score) -> "pd.Series":
            return summary[column].map(SCORES[score].show)

        summary = self.summary()
        # A method that failed on some seeds has a mean over other splits, which leaves out its failures.
        comparable = summary["rank"].where(summary["seeds"] == summary.groupby("noise")["seeds"].transform("max"))
        is_best = comparable == comparable.groupby(summary["noise"]).transform("min")
        table = pd.DataFrame(
            {
                "Noise": summary["noise"].map("{:g}".format),
                "Method": summary["method"] + is_best.map({True: " *", False: ""}),
                "Chosen strength": summary["strength"],
                "Seeds": summary["seeds"].astype(str),
                "Train": show("train"),
                "Validation": show("val"),
                "Test": show("test") + show("test_std").map(lambda spread: spread and f" +/- {spread}"),
                **{SCORES[name].heading: show(name, name) for name in self.scores[1:]},
            }
        )
        return table.assign(Paper=show("published")) if self.manifest["published"] else table

    @property
    def caption(self) -> str:
        """How to read the table."""
        score = "Accuracy in percent" if self.score == "accuracy" else "R-squared"
        return (
            f"{score}: mean +/- standard deviation over seeds. * leads {SCORES[self.select].phrase} in validation, "
            "which may be chance. A strength such as 0.5x is a share of each layer's unconstrained norm. Where seeds "
            "chose different strengths, the number that chose each is in brackets."
        )

    def finalists(self) -> list[tuple[Trial, Record]]:
        """Seed 0's chosen trial of each method and noise level, from the best on validation over all seeds down."""
        chosen = self.runs[self.runs["selected"] & (self.runs["seed"] == KEPT_SEED)]
        ranked = self.summary().merge(chosen.reset_index()[["noise", "method", "index"]])
        return [self.trials[row] for row in ranked.sort_values(["seeds", "rank"], ascending=[False, True])["index"]]

    @property
    def model(self) -> dict[str, Any] | None:
        """The ``method``, ``strength``, ``noise``, ``run`` and ``epoch`` of the folder's model, if it holds one."""
        return self.manifest.get("model") if (self.path / MODEL_FILE).exists() else None

    def model_note(self) -> str:
        """Which model the folder holds, if any."""
        if not (model := self.model):
            reason = ": it has format 1, which kept no weights" if self.manifest["format"] == 1 else ""
            return f"This folder holds no model{reason}."
        is_latest = (model["method"], model["run"]) in [(t.method, t.run.name) for t, _ in self.finalists()[:1]]
        when = "" if is_latest else " before the latest runs were added"
        strength = model["strength"] and f" at {model['strength']}"
        noise = f" and noise {model['noise']:g}" if len(self.manifest["settings"]["noise"]) > 1 else ""
        return f"The model that validation chose{when}: {in_words(model['method'])}{strength}, from seed 0{noise}."

    def model_commands(self) -> dict[str, str]:
        """The commands that use the model and that train it again, by what they do."""
        if not self.model:
            return {}
        path = self.path.absolute() if str(self.path).startswith("-") else self.path
        is_table = isinstance(self.manifest["about"]["input"][0], str)  # names of features, or else a shape
        rows = "new_rows.csv" if is_table else "new_rows.npz"
        return {
            "Predict": shlex.join(["lipreg", "predict", str(path), rows, "--out", "predictions.csv"]),
            "Train again": shlex.join(["lipreg", "fit", "--config", str(path / CONFIG_FILE)]),
        }

    def problems(self) -> list[str]:
        """A line for each reason that kept runs from finishing."""
        runs = self.runs[self.runs["status"] != "finished"].drop_duplicates("run")
        counts = Counter(zip(runs["status"], runs["error"], strict=True))
        return [f"{count} {status}" + (error and f": {error}") for (status, error), count in counts.items()]

    def _rank(self, runs: "pd.DataFrame") -> "pd.Series":
        return -SCORES[self.select].sign * runs[f"val_{self.select}"]


def _tally(labels: list[str]) -> str:
    """The labels that the seeds chose, the most frequent first.

    >>> _tally(["0.5x", "0.25x", "0.5x"]), _tally(["8", "8"])
    ('0.5x (2), 0.25x (1)', '8')
    """
    counts = Counter(labels).most_common()
    return counts[0][0] if len(counts) == 1 else ", ".join(f"{label} ({count})" for label, count in counts)
