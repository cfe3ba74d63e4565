"""Read a CSV or Parquet file into a DataFrame, as it stands."""

import csv
import gzip
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from lipreg.data.examples import Columns
from lipreg.data.memory import require_memory
from lipreg.data.numbers import find_decimal_mark

_DELIMITERS = ",;\t|"
_HEAD = 2**20  # characters in which the header, the delimiter and the decimal mark are looked for
_HEADER_ROWS = 50


def read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow.parquet import read_metadata

    metadata = read_metadata(path)
    require_memory(8 * metadata.num_rows * metadata.num_columns, str(path))
    return pd.read_parquet(path)


def read_csv(path: Path, known_column: str | None, columns: Columns) -> tuple[pd.DataFrame, str | None]:
    """Return the table under the first row that names ``known_column``, and its decimal mark.

    The table's index is each row's number in the file, as a spreadsheet would show it.
    """
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            head = file.read(_HEAD) + file.readline(16 * _HEAD)
            delimiter, skipped, names = _find_header(head, known_column)
            names = respelled(names, [*columns.drop, *columns.categorical])
            cells_per_character = len(names) * (head.count("\n") + 1) / len(head)
            _require_memory(path, 1 + 8 * min(1, cells_per_character))
            body = list(csv.reader(io.StringIO(head), delimiter=delimiter))[skipped:]
            numeric = [i for i, name in enumerate(names) if name not in (*columns.drop, *columns.categorical)]
            cells = chain.from_iterable((row[i] for i in numeric if i < len(row)) for row in body)
            decimal = columns.decimal or find_decimal_mark(cells, delimiter)
            file.seek(0)
            table = pd.read_csv(
                file,
                sep=delimiter,
                skiprows=skipped,
                names=range(len(names) + 1),  # a spare column catches rows that are too long
                dtype=dict.fromkeys(set(range(len(names))).difference(numeric), str),
                decimal=decimal or ".",
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
            if any(
                cells.astype(str).str.contains("\n").any() for _, cells in table.select_dtypes(exclude="number").items()
            ):
                file.seek(0)
                _refuse_stray_quotes(file, delimiter, path)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (csv.Error, pd.errors.ParserError, gzip.BadGzipFile, EOFError) as error:
        raise ValueError(f"{path} is not a well-formed table: {error}") from error
    too_long = table.pop(len(names)).notna().to_numpy() | (not isinstance(table.index, pd.RangeIndex))
    if too_long.any():
        raise ValueError(
            f"Row {too_long.argmax() + skipped + 1} of {path} has more than the header's {len(names)} cells."
        )
    return table.set_axis(names, axis=1).set_axis(range(skipped + 1, skipped + 1 + len(table))), decimal


def _refuse_stray_quotes(lines: Iterable[str], delimiter: str, path: Path) -> None:
    """A cell may span lines. But pandas also joins all the rows between two stray quotes into one."""
    reader, complete = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 0
    try:
        for _ in reader:
            complete = reader.line_num
    except csv.Error as error:
        raise ValueError(f"Line {complete + 1} of {path} opens a quote that is not properly closed.") from error


def _find_header(head: str, known_column: str | None) -> tuple[str, int, list[str]]:
    """Return the delimiter, the number of rows up to and with the header, and the header's cells."""
    rows = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # under the wrong delimiter, a long line is one overlong cell
            for number, cells in enumerate(islice(reader, _HEADER_ROWS), 1):
                rows.append((delimiter, number, [cell.strip() for cell in cells]))
    # A title fills fewer cells than the header. The first cell does not count: above row numbers it is empty.
    rows.sort(key=lambda row: (-sum(map(bool, row[2][1:])), row[1]))
    for row in rows:
        if known_column in respelled(row[2], [known_column]) and sum(map(bool, row[2])) > 1:
            return row
    if not rows or sum(map(bool, rows[0][2])) < 2:
        raise ValueError("The table needs two or more columns, separated by commas, semicolons, tabs or bars.")
    raise unknown_column("target", known_column, rows[0][2])


def respelled(names: Sequence[str], wanted: Iterable[str | None]) -> list[str]:
    """Give a column the spelling that the user asks for, if no other column's name differs from it only in case."""
    spellings = {name.casefold(): name for name in wanted if isinstance(name, str)}
    counts = Counter(name.casefold() for name in names)
    return [spellings.get(key, name) if counts[key := name.casefold()] == 1 else name for name in names]


def unknown_column(argument: str, name: str | None, names: list[str]) -> ValueError:
    return ValueError(
        f"{argument} must name a column, got {name!r}. The columns are: {', '.join(map(repr, names[:100]))}."
    )


def _require_memory(path: Path, bytes_per_byte: float) -> None:
    size = path.stat().st_size
    require_memory(size * bytes_per_byte, str(path))
    if path.suffix.lower() == ".gz":
        size = 0
        with gzip.open(path) as file:
            for chunk in iter(partial(file.read, 2**24), b""):
                size += len(chunk)
                require_memory(size * bytes_per_byte, f"What was unzipped so far of {path}")
