"""The scores so far, in a file, so that an interrupted benchmark goes on where it stopped."""

import json
from collections.abc import Callable
from pathlib import Path

from benchmarks.certified.training import Run, Score

VERSION = 1


class Results:
    """A JSON file with the score of each finished run, under a key that holds all of the run's settings."""

    def __init__(self, path: Path) -> None:
        self.path = path
        stored = json.loads(path.read_text()) if path.exists() else {"version": VERSION, "scores": {}}
        if not isinstance(stored, dict) or stored.get("version") != VERSION or "scores" not in stored:
            raise ValueError(f"{path} is not a results file of version {VERSION}.")
        self.scores: dict[str, dict[str, float]] = stored["scores"]

    def score(self, run: Run, train: Callable[[Run], Score]) -> Score:
        """The stored score, or else the one from `train`, which is then stored."""
        key = json.dumps(run)
        if key not in self.scores:
            self.scores[key] = train(run)._asdict()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_suffix(".partial")
            partial.write_text(json.dumps({"version": VERSION, "scores": self.scores}, indent=1) + "\n")
            partial.replace(self.path)
        return Score(**self.scores[key])
