"""A study's folder: its settings and a record of each run. Everything else in it is made from these."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FORMAT = 1

Record = dict[str, Any]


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
        _write(self._manifest, {"format": FORMAT, **manifest}, indent=1)

    def manifest(self) -> dict[str, Any]:
        if not self._manifest.exists():
            raise FileNotFoundError(f"{self.path} holds no study: it has no {self._manifest.name}")
        manifest = _read(self._manifest)
        if (found := manifest.get("format")) != FORMAT:
            raise ValueError(f"{self._manifest} has format {found}, but this version of lipreg reads format {FORMAT}")
        return manifest

    def records(self) -> dict[str, Record]:
        """The record of each run that has ended, by the run's name."""
        return {file.stem: _read(file) for file in self.path.glob("records/*.json")}

    def save(self, name: str, record: Record) -> None:
        _write(self.path / "records" / f"{name}.json", record)


def _read(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is damaged ({error}): restore or delete it") from None


def _write(file: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.stem}.{os.getpid()}")
    with draft.open("w", encoding="utf-8") as stream:
        stream.write(json.dumps(content, indent=indent))
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)
