"""Write files for users: never half a file, and never a formula where they gave text."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

if TYPE_CHECKING:
    from pandas import DataFrame

# What a spreadsheet would compute. A lone sign and a signed number are harmless.
_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![0-9.,]*(?:[eE][+-]?[0-9]+)?\Z))")


def write_whole(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Write a file, text as UTF-8. If that fails or is killed midway, a file that was there stays as it was.

    A link of that name is replaced and not followed: in a folder from elsewhere, it could point to any file.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.draft")
    try:
        with draft.open("xb") as stream:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def csv_text(table: DataFrame) -> str:
    """Return the table as CSV, with an apostrophe before any text that a spreadsheet would take for a formula.

    Examples:
        >>> import pandas as pd
        >>> csv_text(pd.DataFrame({"label": ["=1+1", "-1", "+"]})).split()
        ['label', "'=1+1", '-1', '+']
    """
    table = table.rename(columns=_as_text)
    for position, kind in enumerate(table.dtypes):
        if kind.kind == "O":
            table.isetitem(position, [_as_text(cell) for cell in table.iloc[:, position]])
    return table.to_csv(index=False, lineterminator="\r\n")  # with this line end, a lone "\r" in a cell is quoted too


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
