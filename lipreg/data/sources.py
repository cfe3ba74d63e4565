"""Choose the reader for a source."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from lipreg.data.arrays import from_arrays, from_dataset, read_npz
from lipreg.data.examples import Columns, Examples
from lipreg.data.named import NAMES, READERS, canonical_name

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".xlsx", ".parquet")


def source_kind(source: Any, columns: Columns) -> str:
    """Say what ``source`` is, without reading it, or raise an error that lists what it could be."""
    kind = _kind(source)
    if kind != "table" and columns != Columns():
        raise ValueError(
            "target, drop, categorical and decimal describe a table: a CSV, Excel or Parquet file, or a DataFrame."
        )
    return kind


def read_source(source: Any, columns: Columns, data_dir: Path) -> Examples:
    match source_kind(source, columns):
        case "table":
            from lipreg.data.tables import read_table

            return read_table(source, columns)
        case "npz":
            return read_npz(Path(source).expanduser())
        case "arrays":
            return from_arrays(*source)
        case "dataset":
            return from_dataset(source)
        case name:
            return READERS[name](data_dir)


def is_table(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).name.lower().endswith(TABLE_SUFFIXES)
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


def _kind(source: Any) -> str:
    if isinstance(source, str) and (name := canonical_name(source)):
        return name
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not is_table(path) and path.suffix.lower() != ".npz":
            raise ValueError(
                f"Unknown data set {os.fspath(source)!r}. Choose from {', '.join(NAMES)}, "
                f"or give a file that ends in {', '.join(TABLE_SUFFIXES)} or .npz."
            )
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        return "npz" if path.suffix.lower() == ".npz" else "table"
    if isinstance(source, Dataset):
        return "dataset"
    if isinstance(source, tuple | list) and len(source) == 2:
        return "arrays"
    if is_table(source):
        return "table"
    raise TypeError(
        "source must be a data set's name, a file's path, a DataFrame, (x, y) arrays or a Dataset, "
        f"got {type(source).__name__}."
    )
