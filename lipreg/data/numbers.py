"""Numbers as spreadsheets write them: grouped, with either decimal mark, in percent or in a currency."""

import re
from collections.abc import Iterable

import pandas as pd

MISSING = ("", "?", "na", "n/a", "nan", "null", "<na>", "#n/a")
NO_NUMBER = (*MISSING, "none", "nil", "n.a.", "missing", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}")
_SPACERS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_UNITS = "[ \N{NO-BREAK SPACE}]*[$€£¥%][ \N{NO-BREAK SPACE}]*"


def _pattern(decimal: str | None) -> str:
    """Match a number with this decimal mark. While the mark is unknown, neither mark may group digits."""
    grouping = _SPACERS + {".": ",", ",": ".", None: ""}[decimal]
    mark = re.escape(decimal or ".")
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping}][0-9]{{3}})+)"
    return f"[+-]?(?:{whole}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][+-]?[0-9]+)?"


def _bare(text: pd.Series) -> pd.Series:
    return text.str.replace("\N{MINUS SIGN}", "-").str.replace(_UNITS, "", regex=True)


def parse_numbers(text: pd.Series, decimal: str | None) -> pd.Series:
    """Return each text's number, or NaN if it is none.

    Example:
        >>> parse_numbers(pd.Series(["1.234,5", "12 %", "1.5", "7 €"]), ",").tolist()
        [1234.5, 0.12, nan, 7.0]
    """
    bare = _bare(text)
    digits = bare[bare.str.fullmatch(_pattern(decimal))].str.replace(f"[^0-9eE{decimal or '.'}+-]", "", regex=True)
    numbers = digits.str.replace(",", ".").astype(float).reindex(text.index)
    return numbers.mask(text.str.contains("%", regex=False), numbers / 100)


def find_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the mark that the cells use, or None if they show none. Refuse to guess about ``1,234``."""
    bare = _bare(pd.Series(list(cells), dtype=str).str.strip())
    marked = bare[bare.str.contains("[.,]")]
    as_point, as_comma = (marked.str.fullmatch(_pattern(mark)) for mark in ".,")
    points, commas = (as_point & ~as_comma).sum(), (as_comma & ~as_point).sum()
    if points or commas:
        return "." if points >= commas else ","
    for cell in marked[as_point & as_comma]:
        if "," in cell or delimiter == ";":
            raise ValueError(f"{cell!r} could be a fraction or a number of thousands. Set decimal to '.' or ','.")
    return None
