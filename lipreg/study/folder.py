"""A study's folder: its settings and a record of each run. Everything else in it is made from these."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lipreg.checks import one_of
from lipreg.files import write_whole
from lipreg.norms import NORMS

FORMAT = 1

Record = dict[str, Any]

# What the files must hold: a type, a list of one shape, or a mapping, in which the key `str` stands for every key.
_NUMBER = int | float
_SNAPSHOT = {"epoch": int, "metrics": {str: _NUMBER}, "norms": {norm: {str: _NUMBER} for norm in NORMS}}
_FINISHED = {"bounds": {str: _NUMBER}, "batch_norms": [str], "history": {str: [[_NUMBER]]}, "last": _SNAPSHOT}
_CANDIDATE = {"label": str, "strength": _NUMBER | None, "model_args": dict, "constraint": dict, "early_stopping": bool}
_MANIFEST = {
    "title": str,
    "score": str,
    "published": {str: _NUMBER},
    "about": {"rows": str},
    "settings": {"data": str, "noise": [_NUMBER], "seeds": int, "methods": [{"name": str, "candidates": [_CANDIDATE]}]},
}


class Folder:
    """Reads and writes ``study.json`` and ``records/``. A file is either whole or absent, whenever a kill comes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._manifest = self.path / "study.json"

    def claim(self, manifest: Mapping[str, Any]) -> None:
        """Start a study here, or continue one that has the same ``settings``."""
        if self._manifest.exists():
            stored, wanted = self.manifest()["settings"], manifest["settings"]
            if changed := [key for key in wanted if json.dumps(stored.get(key)) != json.dumps(wanted[key])]:
                raise FileExistsError(f"{self.path} holds a study with other {', '.join(changed)}: use another folder")
        elif self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise FileExistsError(f"{self.path} is not empty and holds no study: use another folder")
        self.path.mkdir(parents=True, exist_ok=True)
        write_whole(self._manifest, json.dumps({"format": FORMAT, **manifest}, indent=1))

    def manifest(self) -> dict[str, Any]:
        if not self._manifest.exists():
            raise FileNotFoundError(f"{self.path} holds no study: it has no {self._manifest.name}")
        with _naming_damage(self._manifest):
            manifest = _require({"format": int}, json.loads(self._manifest.read_bytes()))
        if (found := manifest["format"]) != FORMAT:
            raise ValueError(f"{self._manifest} has format {found}, but this version of lipreg reads format {FORMAT}")
        with _naming_damage(self._manifest):
            return _require(_MANIFEST, manifest)

    def records(self) -> dict[str, Record]:
        """The record of each run that has ended, by the run's name."""
        return {file.stem: _read_record(file) for file in self.path.glob("records/[!.]*.json")}

    def save(self, name: str, record: Record) -> None:
        (self.path / "records").mkdir(exist_ok=True)
        write_whole(self.path / "records" / f"{name}.json", json.dumps(record))


def _read_record(file: Path) -> Record:
    with _naming_damage(file):
        record = _require({"status": str}, json.loads(file.read_bytes()))
        if one_of("status", record["status"], ("finished", "diverged", "failed")) != "finished":
            return _require({"error": str}, record)
        return _require(_FINISHED | ({"best": _SNAPSHOT} if "best" in record else {}), record)


@contextmanager
def _naming_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is damaged ({error}): restore or delete it") from None


def _require(shape: Any, value: Any, name: str = "its content") -> Any:
    """Return the value if it has the shape, or raise ValueError with the first part that does not."""
    if not isinstance(value, type(shape) if isinstance(shape, dict | list) else shape):
        raise ValueError(f"{name} is missing or of the wrong type")
    if isinstance(shape, list):
        for item in value:
            _require(shape[0], item, name)
    elif isinstance(shape, dict):
        for key in value if str in shape else shape:
            _require(shape.get(key) or shape[str], value.get(key), repr(key))
    return value
