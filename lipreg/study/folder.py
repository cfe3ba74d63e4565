"""A study's folder: its settings, a record of each run, and weights. Everything else in it is made from these."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lipreg.checks import one_of
from lipreg.files import write_whole
from lipreg.norms import NORMS
from lipreg.study.methods import from_plain
from lipreg.study.plan import check_size
from lipreg.study.scores import SCORES

FORMAT = 2
CONFIG_FILE = "model.yaml"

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
_SINCE_FORMAT_2 = {
    "sample": {"test_rows": int, "overlap": _NUMBER, "guess": _NUMBER},
    "settings": {"select": str, "scores": [str], "test_noise": _NUMBER, "attack_radius": _NUMBER},
}
_MODEL = {"method": str, "strength": str, "noise": _NUMBER, "run": str, "epoch": int}


class Folder:
    """Reads and writes ``study.json``, ``records/`` and ``weights/``. A file is either whole or absent."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._manifest = self.path / "study.json"

    @property
    def holds_study(self) -> bool:
        return self._manifest.exists()

    def claim(self, manifest: Mapping[str, Any], fingerprints: Collection[str]) -> None:
        """Start a study here, or continue one whose ``settings`` differ at most in having fewer seeds or methods.

        Args:
            fingerprints: The hash of the data for each number of seeds. The stored ``data`` setting must be among them.
        """
        earlier = self.manifest() if self.holds_study else {}
        if stored := earlier.get("settings"):
            fixed = {key: value for key, value in manifest["settings"].items() if key not in ("seeds", "methods")}
            if stored["data"] in fingerprints:
                del fixed["data"]
            if changed := [key for key, value in fixed.items() if json.dumps(stored.get(key)) != json.dumps(value)]:
                raise FileExistsError(f"{self.path} holds a study with other {', '.join(changed)}: use another folder")
        elif self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise FileExistsError(f"{self.path} is not empty and holds no study: use another folder")
        self._write_manifest({**earlier, **manifest})

    def manifest(self) -> dict[str, Any]:
        """The content of ``study.json``, with all that the latest format has. ``format`` stays the stored one."""
        if not self.holds_study:
            raise FileNotFoundError(f"{self.path} holds no study: it has no {self._manifest.name}")
        with _naming_damage(self._manifest):
            manifest = _require({"format": int}, _read_json(self._manifest))
        if (found := manifest["format"]) not in (1, FORMAT):
            raise ValueError(f"{self._manifest} has format {found}, but this lipreg reads formats 1 to {FORMAT}")
        with _naming_damage(self._manifest):
            _require(_MANIFEST, manifest)
            shape = _SINCE_FORMAT_2 | ({"model": _MODEL} if "model" in manifest else {})
            manifest = _require(shape, _from_format_1(manifest) if found == 1 else manifest)
            settings = manifest["settings"]
            for name in (manifest["score"], settings["select"], *settings["scores"]):
                one_of("each score", name, tuple(SCORES))
            check_size(from_plain(settings["methods"]), settings["noise"], settings["seeds"])
        return manifest

    def records(self) -> dict[str, Record]:
        """The record of each run that has ended, by the run's name."""
        return {file.stem: _read_record(file) for file in self.path.glob("records/[!.]*.json")}

    def save(self, name: str, record: Record) -> None:
        write_whole(self.path / "records" / f"{name}.json", json.dumps(record))
        if record["status"] != "failed":
            for file in self.path.glob(f"unfinished/{name}[.-]*"):  # its checkpoints, and a draft that a kill left
                file.unlink()

    def save_weights(self, name: str, by_stage: Mapping[str, bytes]) -> None:
        for stage, content in by_stage.items():
            write_whole(self.weights(f"{name}-{stage}"), content)

    def weights(self, name: str) -> Path:
        return self.path / "weights" / f"{name}.safetensors"

    def checkpoint(self, name: str, keeps_best: bool) -> Path:
        """An unfinished run's checkpoint. One that holds the best epoch too has another name."""
        return self.path / "unfinished" / f"{name}{'-best' * keeps_best}.ckpt"

    def delete_weights_except(self, names: Collection[str]) -> None:
        for file in self.path.glob("weights/*-seed*.safetensors"):
            if file.stem not in names:
                file.unlink()

    def note_model(self, model: Mapping[str, Any]) -> None:
        """Say in ``study.json`` which run the folder's model is."""
        self._write_manifest(self.manifest() | {"model": model})

    def _write_manifest(self, manifest: Mapping[str, Any]) -> None:
        write_whole(self._manifest, json.dumps({**manifest, "format": FORMAT}, indent=1))


def _from_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has only the main score, and the splits' sizes as text. To be safe, seeds count as one test set."""
    *_, test = (int(part.split()[0].replace(",", "")) for part in manifest["about"]["rows"].split(", "))
    classes = manifest["about"].get("classes")
    sample = {"test_rows": test, "overlap": 1.0, "guess": 1 / len(classes) if classes else 0.0}
    scoring = {"select": manifest["score"], "scores": [], "test_noise": 0.5, "attack_radius": 0.15}
    return manifest | {"sample": sample, "settings": manifest["settings"] | scoring}


def _read_json(file: Path) -> Any:
    if not file.is_file():  # a pipe or a device could be read without end
        raise ValueError("it is no plain file")
    return json.loads(file.read_bytes())


def _read_record(file: Path) -> Record:
    with _naming_damage(file):
        record = _require({"status": str}, _read_json(file))
        if one_of("status", record["status"], ("finished", "diverged", "failed")) != "finished":
            return _require({"error": str}, record)
        return _require(_FINISHED | ({"best": _SNAPSHOT} if "best" in record else {}), record)


@contextmanager
def _naming_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{file} is damaged ({error}): restore or delete it") from None


def _require(shape: Any, value: Any, name: str = "its content") -> Any:
    """Return the value if it has the shape, or raise ValueError with the first part that does not."""
    kind: Any = type(shape) if isinstance(shape, dict | list) else shape
    if not isinstance(value, kind):
        raise ValueError(f"{name} is missing or of the wrong type")
    if isinstance(shape, list):
        for item in value:
            _require(shape[0], item, name)
    elif isinstance(shape, dict):
        for key in value if str in shape else shape:
            _require(shape.get(key) or shape[str], value.get(key), repr(key))
    return value
