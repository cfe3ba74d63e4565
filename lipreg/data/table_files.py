"""Open a table as it stands. In a text file or a workbook, a row's index is the number that a spreadsheet shows."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import islice
from pathlib import Path
from zipfile import BadZipFile

import pandas as pd
from charset_normalizer import from_bytes
from pyarrow.parquet import read_metadata
from python_calamine import CalamineError

from lipreg.data.columns import find_decimal_mark, tidy
from lipreg.data.examples import Columns, Table
from lipreg.data.memory import read_within_memory, require_memory, require_memory_to_unzip
from lipreg.data.targets import FEW_VALUES

_AS_WRITTEN = {"keep_default_na": False, "na_values": [""], "skip_blank_lines": False, "skipinitialspace": True}
_DAMAGED = (csv.Error, pd.errors.ParserError, gzip.BadGzipFile, EOFError, zlib.error, BadZipFile, CalamineError)


def open_table(source: Table, wanted: list[str], columns: Columns, usual: str) -> tuple[pd.DataFrame, str]:
    """Return the table whose header has the ``wanted`` names, and its decimal mark: ``usual`` if it shows none."""
    decimal, doubtful = columns.decimal, ","  # the marks that could also group thousands
    try:
        if isinstance(source, pd.DataFrame):
            require_memory(8 * source.size, "The DataFrame")
            table = source if source.index.is_unique else source.reset_index(drop=True)
        elif (path := Path(source).expanduser()).suffix.lower() == ".parquet":
            require_memory(8 * (metadata := read_metadata(path)).num_rows * metadata.num_columns, str(path))
            table = pd.read_parquet(path).reset_index(drop=True)
        elif path.suffix.lower() == ".xlsx":
            table, doubtful = _read_workbook(path, wanted), ".,"
        else:
            table, decimal, doubtful = _read_csv(path, wanted, columns)
    except _DAMAGED as error:
        raise ValueError(f"{source} is not a well-formed table: {error}") from error
    table = table.set_axis(respelled(table.columns, wanted), axis=1)
    if len(twice := table.columns[table.columns.duplicated() & (table.columns != "")]):
        raise ValueError(f"More than one column is named {twice[0]!r}. Rename one.")
    return table, decimal or find_decimal_mark(table, columns, "" if usual else doubtful) or usual


def respelled(cells: Iterable[object], wanted: Sequence[str]) -> list[str]:
    """Give each column the wanted spelling of its name, unless another column's name differs from it only in case."""
    names, spellings = list(map(tidy, cells)), {tidy(name).casefold(): name for name in wanted}
    counts = Counter(name.casefold() for name in names)
    return [spellings.get(key, name) if counts[key := name.casefold()] == 1 else name for name in names]


def _find_header(rows: Iterable[Sequence[object]], wanted: list[str]) -> tuple[tuple[int, int], int, list[str]]:
    """Return the score, number and cells of the first row with the most wanted names, then the most filled cells."""
    found = [((-1, 0), 0, list[str]())]
    with suppress(csv.Error):  # under the wrong delimiter, a long line is one overlong cell
        for number, row in enumerate(islice(rows, 50), 1):
            names = respelled(row, wanted)  # the first cell does not count as filled: above row numbers it is empty
            found.append(((len({*wanted} & {*names}), sum(map(bool, names[1:]))), number, names))
    return max(found, key=lambda header: header[0])


def _read_workbook(path: Path, wanted: list[str]) -> pd.DataFrame:
    require_memory_to_unzip(path)
    sheets = pd.read_excel(path, None, header=None, dtype=object, engine="calamine", na_filter=False)
    headers = {name: _find_header(sheet.to_numpy(), wanted) for name, sheet in sheets.items()}
    best, *others = sorted(headers, key=lambda name: headers[name][0], reverse=True)
    score, number, names = headers[best]
    if others and headers[others[0]][0] == score and score[0] > 0:
        raise ValueError(f"Sheets {best!r} and {others[0]!r} of {path} both hold the table. Save one of them alone.")
    table = sheets[best].iloc[number:].set_axis(names, axis=1).rename(index=lambda row: row + 1)
    return table.mask(table == "").dropna(how="all").infer_objects()


def _read_csv(path: Path, wanted: list[str], columns: Columns) -> tuple[pd.DataFrame, str | None, str]:
    # The library's scores are tuned for prose, so the threshold accepts every valid decoding, and Unicode is preferred.
    if not (texts := from_bytes(read_within_memory(path), threshold=1e9, cp_isolation=["utf_8", "utf_16", "cp1252"])):
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as 'CSV UTF-8'.")
    content = re.sub(r"\r\n?", "\n", str(min(texts, key=lambda text: text.encoding == "cp1252"))).encode()

    def rows(sep: str, strict: bool = False) -> Iterator[list[str]]:
        return csv.reader(map(bytes.decode, BytesIO(content)), delimiter=sep, skipinitialspace=True, strict=strict)

    sep, (_, top, names) = max(((d, _find_header(rows(d), wanted)) for d in ",;\t|"), key=lambda pair: pair[1][0])
    require_memory(len(content) + 8 * len(names) * content.count(b"\n"), str(path))
    # A file that was cut off ends without a line break, in fewer cells or a shorter cell than any line above has.
    tail = content[-(2**20) :].decode(errors="ignore").split("\n")[top:]
    *above, last = [(line.count(sep), len(line.rpartition(sep)[2])) for line in tail if line] or [(0, 0)]
    if len(above) > FEW_VALUES and not content.endswith(b"\n") and last < min(above):
        raise ValueError(f"The last line of {path} seems to be cut off. If it is whole, end it with a line break.")
    # A spare column catches rows that are too long. pandas reads numbers fastest, once the decimal mark is known.
    read = partial(pd.read_csv, sep=sep, skiprows=top, names=range(len(names) + 1), **_AS_WRITTEN)
    head = read(BytesIO(content), dtype=str, nrows=200).rename(columns=dict(enumerate(names)))
    decimal = columns.decimal or find_decimal_mark(head, columns, doubtful="")
    as_text = {i: str for i, name in enumerate(names) if name in columns.categorical or not (decimal or sep == ",")}
    table = read(BytesIO(content), dtype=as_text, decimal=decimal or ".", low_memory=False)
    if (long := table.pop(len(names)).notna().to_numpy() | (not isinstance(table.index, pd.RangeIndex))).any():
        raise ValueError(f"Row {long.argmax() + top + 1} of {path} has more than the header's {len(names)} cells.")
    if content.count(b"\n", 0, -1) >= top + len(table):  # a cell spans lines, or two stray quotes have joined rows
        whole: list[int] = []
        try:
            whole.extend(map(len, rows(sep, strict=True)))
        except csv.Error as error:
            raise ValueError(f"Row {len(whole) + 1} of {path} opens a quote that is not properly closed.") from error
    table = table.set_axis(names, axis=1).set_axis(table.index + top + 1)
    return table.dropna(how="all"), decimal, "," if sep == "," else ".,"
