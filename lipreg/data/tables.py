"""Users' tables: choose the rows and columns that a model can learn from."""

import os
import re
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from lightning.pytorch.utilities import rank_zero_warn

from lipreg.data.columns import as_categories, as_known_categories, case_twins, interpret
from lipreg.data.examples import Columns, Examples, Notation
from lipreg.data.memory import require_memory
from lipreg.data.numbers import MISSING
from lipreg.data.table_files import read_csv, read_parquet, respelled, unknown_column
from lipreg.data.targets import FEW_VALUES

Table: TypeAlias = str | os.PathLike | pd.DataFrame
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])id|^index|^unnamed: 0)$|[a-z]I[dD]$")


def read_table(source: Table, columns: Columns) -> Examples:
    """Read the target, and every other column that is not dropped as floats or categories."""
    table, decimal = _open(source, [columns.target, *columns.drop, *columns.categorical], columns)
    for argument, names in {
        "target": [columns.target],
        "drop": columns.drop,
        "categorical": columns.categorical,
    }.items():
        for name in names:
            if name not in table:
                raise unknown_column(argument, name, list(table))
    assert columns.target is not None
    table = _labelled_rows(table, columns.target, columns.target in columns.categorical)
    _refuse_totals(table)

    def read(name: str) -> pd.Series:
        return as_categories(table[name]) if name in columns.categorical else interpret(table[name], decimal)

    target = read(columns.target)
    if target.isna().any():
        raise ValueError(f"The target {columns.target!r} has no number in row {target.isna().idxmax()}.")
    if target.dtype == "category" and columns.target not in columns.categorical and (twins := case_twins(target)):
        raise ValueError(
            f"The target {columns.target!r} has labels that differ only in case: {twins}. Correct them, or add the "
            "target to categorical if they are different classes."
        )
    features = {name: read(name) for name in table if name not in (columns.target, *columns.drop)}
    features = {name: column for name, column in features.items() if name in columns.categorical or _is_usable(column)}
    if not features:
        raise ValueError(f"The table has no usable column beside the target {columns.target!r}.")
    for name, column in features.items():
        if column.dtype == "category" and name not in columns.categorical and (twins := case_twins(column)):
            rank_zero_warn(f"Column {name!r} has values that differ only in case, and count as different: {twins}.")
    notations = {name: Notation(decimal=decimal) for name in features if decimal}
    return Examples(pd.DataFrame(features), _target_values(target), notations=notations)


def read_like(source, encoder, decimal, keep):
    names = [*encoder.numeric, *encoder.one_hot]
    decimal = decimal or next((n.get("decimal") for n in encoder.notations.values()), None)
    table, decimal = _open(source, [*names, *keep], Columns(None, keep, tuple(encoder.categories), decimal))
    if missing := [name for name in (*names, *keep) if name not in table]:
        raise ValueError(f"The new rows lack the columns {missing}.")
    columns = {
        name: as_known_categories(table[name], pd.Index(encoder.categories[name]))
        if name in encoder.categories
        else interpret(table[name], decimal, numeric=True)
        for name in names
    }
    return pd.DataFrame(columns), table[list(keep)]


def _open(source: Table, wanted: list[str | None], columns: Columns) -> tuple[pd.DataFrame, str | None]:
    """Return the table with its columns named by text, and its decimal mark. The first wanted name finds the header."""
    decimal = columns.decimal
    if isinstance(source, pd.DataFrame):
        require_memory(8 * source.size, "The DataFrame")
        table = source if source.index.is_unique else source.reset_index(drop=True)
    elif (path := Path(source).expanduser()).suffix.lower() == ".parquet":
        table = read_parquet(path).reset_index(drop=True)
    else:
        table, decimal = read_csv(path, wanted[0], columns)
        table = table.dropna(how="all")
    table = table.set_axis(respelled([str(name).strip() for name in table.columns], wanted), axis=1)
    if table.loc[:, table.columns == ""].notna().any(axis=None):
        rank_zero_warn("A column without a name, such as a row number, is left out.")
    table = table.loc[:, table.columns != ""]
    if not table.columns.is_unique:
        raise ValueError(f"More than one column is named {table.columns[table.columns.duplicated()][0]!r}. Rename one.")
    return table, decimal


def _labelled_rows(table: pd.DataFrame, target: str, literal: bool) -> pd.DataFrame:
    """Leave out rows without a target. Unless ``literal``, texts such as ``NA`` count as none."""
    labels = table[target]
    if not pd.api.types.is_numeric_dtype(labels):
        labels = as_categories(labels)
        labels = (
            labels
            if literal
            else labels.cat.remove_categories([c for c in labels.cat.categories if c.lower() in MISSING])
        )
    unlabelled = labels.isna()
    if unlabelled.all():
        raise ValueError(f"The table has no row with a value for the target {target!r}.")
    if unlabelled.any():
        rank_zero_warn(
            f"{unlabelled.sum()} of {len(table)} rows are left out, first row {unlabelled.idxmax()}: their {target!r} "
            "is empty or reads like 'NA'. If such a text is a class, add the target to categorical."
        )
    return table[~unlabelled]


def _refuse_totals(table: pd.DataFrame) -> None:
    first_cells = table.iloc[:, 0]
    last = first_cells.iloc[-1]
    if isinstance(last, str) and last.strip(" :").lower() in _TOTALS and (first_cells == last).sum() == 1:
        raise ValueError(
            f"The last row, {table.index[-1]}, starts with {last!r} and seems to sum up the others. Remove it."
        )


def _is_usable(column: pd.Series) -> bool:
    """Leave out row numbers, and text that hardly ever repeats, such as names: it could only be learnt by heart."""
    if column.dtype == "category" and column.nunique() > max(FEW_VALUES, column.count() / 2):
        rank_zero_warn(
            f"Column {column.name!r} is left out: it holds text that seldom repeats, such as "
            f"{column.dropna().iloc[0]!r}. Write it as plain numbers, or add it to categorical or drop."
        )
        return False
    if _IDENTIFIER.search(str(column.name)) and column.nunique() == len(column) > FEW_VALUES:
        rank_zero_warn(
            f"Column {column.name!r} is left out: it seems to number the rows, which in a sorted table gives the "
            "target away. Add it to drop, or rename it to use it."
        )
        return False
    return bool(column.notna().any())


def _target_values(target: pd.Series) -> np.ndarray:
    if target.dtype == "category":
        return target.to_numpy(object)
    values = target.to_numpy(float)
    return values.astype(np.int64) if (values == values.round()).all() and np.abs(values).max() < 2**53 else values
