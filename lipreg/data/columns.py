"""Decide whether each column of a table holds numbers or categories. An ambiguous column is an error."""

import re
import unicodedata
from itertools import compress

import numpy as np
import pandas as pd

from lipreg.data.currencies import CURRENCY
from lipreg.data.examples import Columns, Notation
from lipreg.data.numbers import DATE, MAY_BE_AMOUNT, days, parse_dates, parse_numbers
from lipreg.data.targets import FEW_VALUES

NO_LABEL = ("?", "na", "n/a", "nan", "null", "<na>", "#n/a")
_NO_NUMBER = (*NO_LABEL, "none", "nil", "n.a.", "missing", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\ufeff\0]")
_MARKED = re.compile("[.,][0-9]").search
# pandas.read_csv reads these texts as missing. So does lipreg, so that a file and its DataFrame give the same features.
_NO_VALUE = r"#N/A( N/A)?|#NA|-?1\.#(IND|QNAN)|-?(NaN|nan)|<NA>|N/A|n/a|NA|NULL|null|None"


def tidy(cell: object) -> str:
    """Return a cell as text, with plain spaces and composed accents. ``1``, ``1.0`` and ``" 1"`` come out equal."""
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", text)).split())


def as_categories(column: pd.Series, *, literal: bool = False) -> pd.Series:
    """Read each value as tidy text. Unless ``literal``, ``NA``, ``None`` and the like are missing."""
    try:
        codes, values = pd.factorize(column)
    except TypeError as error:
        raise ValueError(f"Column {column.name!r} holds lists or other nested values. Add it to drop.") from error
    names = pd.Series(map(tidy, values.tolist()), dtype=str)
    names = names.mask(names.str.lower().isin(("true", "false")), names.str.capitalize())
    merged, categories = pd.factorize(names.mask(names.str.fullmatch("" if literal else f"|{_NO_VALUE}")), sort=True)
    coded = pd.Categorical.from_codes(np.append(merged, -1)[codes], categories)
    return pd.Series(coded, column.index, name=column.name)


def as_known_categories(column: pd.Series, known: list[str]) -> pd.Series:
    """Match values to the ``known`` categories in any case, and by value: pandas reads ``007`` and ``7.0`` as 7."""
    typed, column = column.dtype.kind in "iuf", as_categories(column)
    names = pd.Series([*known, *column.cat.categories], dtype=str)
    keys = pd.to_numeric(names, errors="coerce").astype(float).astype(object).fillna(names.str.casefold())
    spellings = names[: len(known)].groupby(keys[: len(known)], sort=False).agg(list).to_dict()
    found = {name: spellings.get(key, []) for name, key in zip(names, keys, strict=True)}
    lost = [name for name in found if typed and len(found[name]) > 1]
    refuse(column, column.isin(lost), "is a number, which several categories spell. Read the column as text")
    renamed = {name: found[name][0] if len(found[name]) == 1 else name for name in found}
    return column.map(renamed, na_action="ignore").astype("category")


def find_decimal_mark(table: pd.DataFrame, columns: Columns, doubtful: str) -> str | None:
    """Return the decimal mark that the table's unambiguous numbers use, or None if it has none.

    Raises:
        ValueError: If it has none, but has an ambiguous one, such as 1,234, whose mark is among ``doubtful``.
    """
    texts = table.loc[:, ~table.columns.isin([*columns.drop, *columns.categorical])].select_dtypes(exclude="number")
    cells = {v: name for name, column in texts.items() for v in column.tolist() if type(v) is str and _MARKED(v)}
    text = pd.Series(map(tidy, cells), dtype=str)
    as_point, as_comma = (parse_numbers(text, mark)[0].notna() for mark in ".,")
    points, commas = (as_point & ~as_comma).sum(), (as_comma & ~as_point).sum()
    if points or commas:
        return "." if points >= commas else ","
    for cell, name in compress(cells.items(), as_point & as_comma):
        if set(cell) & set(doubtful):
            raise ValueError(f"Column {name!r}: {cell!r} could be a fraction or a number of thousands. Set decimal.")
    return None


def interpret(column: pd.Series, decimal: str, known: Notation | None = None) -> tuple[pd.Series, Notation]:
    """Return floats if the column is ``known`` to hold numbers or dates, or mostly does. Otherwise categories."""
    if column.dtype == "category" and known is None:
        return as_categories(column), Notation()
    if column.dtype.kind in "mM":
        values, notation = days(column), Notation(dates=True)
    elif column.dtype.kind in "iuf":
        values, notation = column.astype(float), Notation()
    else:
        values, notation = _from_text(column, decimal or ".", known)
    if values.dtype != "category":
        refuse(column, values.abs() > np.finfo(np.float32).max, "is too large or infinite. Correct it")
    if known is not None and known.get("dates") != notation.get("dates"):
        refuse(column, values.notna(), f"is no {'date' if known.get('dates') else 'number'}, as in training")
    if known is not None and known.get("unit") == "%" != notation.get("unit"):
        refuse(column, values.abs() > 1, "could be a percentage, as in training, or a fraction. Add the % sign")
    return values, notation


def _from_text(column: pd.Series, decimal: str, known: Notation | None) -> tuple[pd.Series, Notation]:
    """`interpret` for a column of text. Each distinct text is parsed once."""
    categories = as_categories(column)
    counts = categories.value_counts(sort=False).set_axis(categories.cat.categories)
    counts = counts[~counts.index.str.lower().isin(_NO_NUMBER)]
    text, rows = pd.Series(counts.index, dtype=str), counts.to_numpy()
    if known is None and len(text) and not text.str.contains("[0-9]").any():
        return categories, Notation()
    remedy = ", or add the column to categorical or drop" if known is None else ""
    if 2 * rows[text.str.fullmatch(DATE)].sum() > rows.sum():
        values, notation = parse_dates(text, known or {})
        fault = "is no valid date, or may be a date of any order. Write it as YYYY-MM-DD"
    else:
        values, units = parse_numbers(text, decimal)
        named, is_money = units[values.notna() & (units != "")], units.str.fullmatch(CURRENCY)
        plain = values.notna() & (is_money | units.isin(("", "%"))) | text.str.fullmatch("-?[0-9][0-9.,]*-?")
        if known is None and 2 * rows[plain].sum() < rows.sum() and (values.hasnans or named.nunique() > 1):
            amounts = text[text.str.contains(MAY_BE_AMOUNT)]
            if FEW_VALUES < len(text) <= min(2 * len(amounts), rows.sum() / 2):
                refuse(column, categories.isin(amounts), f"may be an amount or a code. Write plain numbers{remedy}")
            return categories, Notation()
        unit = next(iter(named.mode()), "") if known is None else known.get("unit", "")
        # Money may lack its sign, and new rows their unit. Beside "5k" or "12%", a bare number is ambiguous.
        may_be_bare = unit != "%" and (known is not None or plain.all())
        values = values.where((units == unit) | (units == "") & may_be_bare | is_money & (unit == ""))
        notation, fault = Notation(unit=unit), "cannot be read like the column's numbers, in their unit. Correct it"
    numbers = values.set_axis(text).reindex(categories).set_axis(column.index).rename(column.name)
    if column.dtype == object and "unit" in notation:  # a workbook's numbers keep their values among its texts
        numbers = numbers.mask(column.map(lambda cell: isinstance(cell, float)), column).astype(float)
    refuse(column, categories.isin(text) & numbers.isna(), fault + remedy)
    return numbers, notation


def refuse(column: pd.Series, faulty: pd.Series, fault: str) -> None:
    """Raise a ValueError that names the first faulty cell, if there is one."""
    if faulty.any():
        row, cell = next(iter(column[faulty].items()))
        raise ValueError(f"Column {column.name!r}, row {row}: {str(cell)!r} {fault}.")
