"""Give each column of a table one meaning: numbers or categories. What could be either is an error."""

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype, is_timedelta64_dtype

from lipreg.data.numbers import NO_NUMBER, parse_numbers

_ISO_DATE = r"[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}"
_LOCAL_DATE = r"[0-9]{1,2}[./-][0-9]{1,2}[./-][0-9]{2,4}\b"
_LARGEST = float(np.finfo(np.float32).max)


def as_categories(column: pd.Series) -> pd.Series:
    """Read each value as trimmed text, so that ``1``, ``1.0`` and ``" 1"`` in a DataFrame are one category."""
    try:
        codes, values = pd.factorize(column)
    except TypeError as error:
        raise ValueError(f"Column {column.name!r} holds lists or other nested values. Add it to drop.") from error
    names = pd.Index([str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in values], dtype=str)
    names = names.str.strip().str.normalize("NFC")
    names = names.where(~names.str.lower().isin(("true", "false")), names.str.capitalize())
    merged, categories = pd.factorize(names.where(names != ""), sort=True)
    return pd.Series(
        pd.Categorical.from_codes(np.append(merged, -1)[codes], categories), column.index, name=column.name
    )


def as_known_categories(column: pd.Series, known: pd.Index) -> pd.Series:
    """Read categories as ``known`` spells them: pandas turns a file's ``007`` and ``7.0`` into the number 7."""
    column = as_categories(column)
    numbers = pd.Series(pd.to_numeric(known, errors="coerce"), known).dropna().drop_duplicates(keep=False)
    spelling = dict(zip(numbers, numbers.index, strict=True))
    new = column.cat.categories.difference(known)
    renamed = {name: spelling.get(value, name) for name, value in zip(new, pd.to_numeric(new, "coerce"), strict=True)}
    return column.map(lambda name: renamed.get(name, name), na_action="ignore").astype("category")


def interpret(column: pd.Series, decimal: str | None, *, numeric: bool = False) -> pd.Series:
    """Return the column as floats if most of it is numbers or dates, or if ``numeric``; otherwise as categories."""
    if is_datetime64_any_dtype(column):
        return interpret(pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC"), decimal)
    if is_timedelta64_dtype(column):
        return column.dt.total_seconds() / 86_400
    if is_numeric_dtype(column) and not is_bool_dtype(column):
        numbers = column.astype(float)
        _refuse(column, numbers.abs() > _LARGEST, "is too large or infinite. Correct it or leave the cell empty")
        return numbers
    categories = as_categories(column)
    if isinstance(column.dtype, pd.CategoricalDtype) and not numeric:
        return categories

    # Each distinct text is read once. `per_row` spreads the results over the rows, the last slot being for empty cells.
    text, codes = pd.Series(categories.cat.categories), categories.cat.codes.to_numpy()

    def per_row(values: pd.Series, empty: float) -> np.ndarray:
        return np.append(values.to_numpy(), empty)[codes]

    present = per_row(~text.str.lower().isin(NO_NUMBER), False)
    values = parse_numbers(text, decimal)
    if (is_date := text.str.match(_ISO_DATE)).any():
        dates = pd.to_datetime(text.where(is_date), format="ISO8601", utc=True, errors="coerce")
        values = interpret(dates, decimal) if is_date.sum() > values.count() else values
    _refuse(column, per_row(text.str.match(_LOCAL_DATE), False), "may be a date of any order. Write it as YYYY-MM-DD")
    numbers = pd.Series(per_row(values, np.nan), column.index, name=column.name)
    looks_numeric = per_row(values.notna() | text.str.fullmatch(r"[-+(]?[0-9][0-9.,]*[-)]?"), False)
    if not numeric and 2 * looks_numeric.sum() < present.sum():
        return categories
    _refuse(
        column, present & numbers.isna().to_numpy(), "cannot be read like the column's numbers. Correct it, set decimal"
    )
    return interpret(numbers, decimal)


def case_twins(column: pd.Series) -> list[str]:
    """Return the first few categories that differ from another only in case."""
    names = column.cat.categories
    return list(names[names.str.casefold().duplicated(keep=False)][:6])


def _refuse(column: pd.Series, faulty: pd.Series | np.ndarray, fault: str) -> None:
    if faulty.any():
        first = int(np.argmax(faulty))
        raise ValueError(
            f"Column {column.name!r}, row {column.index[first]}: {str(column.iloc[first])!r} {fault}, "
            "or add the column to categorical or drop."
        )
