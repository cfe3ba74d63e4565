"""Users' tables: choose the rows and columns that a model can learn from, and read new rows in the same way."""

import re
from collections.abc import Sequence

from lightning.pytorch.utilities import rank_zero_warn
from pandas import DataFrame, Series

from lipreg.checks import abridged
from lipreg.data.columns import NO_LABEL, as_categories, as_known_categories, interpret, refuse, tidy
from lipreg.data.examples import Columns, Examples, Table
from lipreg.data.features import TableEncoder
from lipreg.data.table_files import open_table, respelled
from lipreg.data.targets import FEW_VALUES, near_duplicates, refuse_misspelt_labels

_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])id|^index|^unnamed: 0)$|[a-z]I[dD]$")


def read_table(source: Table, columns: Columns) -> Examples:
    """Read the target, and every other column that is not dropped as floats or categories."""
    named = {"target": [columns.target], "drop": columns.drop, "categorical": columns.categorical}
    table, decimal = open_table(source, [name for names in named.values() for name in names if name], columns, "")
    for argument, names in named.items():
        if missing := [name for name in names if name not in table]:
            raise ValueError(f"{argument} must name a column, got {missing[0]!r}. {_listed(table)}")
    if table.loc[:, table.columns == ""].notna().any(axis=None):
        rank_zero_warn("A column without a name, such as a row number, is left out.")
    table = _body(table)
    target = _read_target(table[columns.target], decimal, declared=columns.target in columns.categorical)
    table = table.loc[target.index]
    _refuse_totals(table)
    features, notations = {}, {}
    for name, column in table.drop(columns=[columns.target, *columns.drop]).items():
        column, notation = (as_categories(column), {}) if name in columns.categorical else interpret(column, decimal)
        if name in columns.categorical or _is_usable(column):
            features[name], notations[name] = column, notation
    if not features:
        raise ValueError(f"The table has no usable column beside the target {columns.target!r}.")
    return Examples(DataFrame(features), target.to_numpy(), decimal=decimal, notations=notations)


def read_like(source: Table, known: TableEncoder, decimal: str | None, keep: Sequence[str]) -> tuple[DataFrame, ...]:
    """Return new rows with the columns and meanings of the training rows, and their ``keep`` columns as they stand."""
    names = [*known.numeric, *known.one_hot]
    keep = respelled(keep, names)
    as_text = (*known.categories, *(name for name in keep if name not in names))
    table, decimal = open_table(source, [*names, *keep], Columns(None, (), as_text, decimal), known.decimal)
    if missing := [name for name in (*names, *keep) if name not in table]:
        raise ValueError(f"The new rows lack the columns {missing}. {_listed(table)}")
    if (table := _body(table)).columns[0] not in known.categories:  # 'Total' may be a category
        _refuse_totals(table)
    features = DataFrame({name: _read_known(table[name], known, decimal) for name in names})
    if (empty := features.isna().all(axis=1)).any():
        rank_zero_warn(f"Row {empty.idxmax()} has no value that the model uses ({empty.sum()} such rows in all).")
    if len(empty := features.columns[features.isna().all()]):
        rank_zero_warn(f"The columns {list(empty)} have no value in any of the new rows.")
    return features, table[keep]


def _read_known(column: Series, known: TableEncoder, decimal: str) -> Series:
    if column.name not in known.categories:
        return interpret(column, decimal, known.notations.get(column.name, {}))[0]
    column = as_known_categories(column, known.categories[column.name])
    if len(unknown := column.cat.categories.difference(known.categories[column.name])):
        rank_zero_warn(f"Column {column.name!r}: unknown values count as missing: {abridged(map(repr, unknown), 5)}.")
    return column


def _listed(table: DataFrame) -> str:
    return f"The columns are: {abridged(map(repr, table), 100) or 'none, as the table is empty'}."


def _body(table: DataFrame) -> DataFrame:
    """Leave out columns without a name, and rows that repeat the header, as in concatenated files."""
    repeats = table = table.drop(columns="", errors="ignore")
    for name in sorted(
        table, key=lambda name: table[name].dtype.kind == "O"
    ):  # a numeric column shows at once that no row does
        cells = repeats[name].tolist() if table[name].dtype.kind == "O" else []
        repeats = repeats.iloc[[row for row, cell in enumerate(cells) if tidy(cell).casefold() == name.casefold()]]
    if len(repeats) == len(table):
        raise ValueError("The table has no row below its header.")
    return table.drop(index=repeats.index)


def _read_target(column: Series, decimal: str, declared: bool) -> Series:
    """Return the labels or numbers of the rows that have one. ``NA`` is missing unless ``declared`` categorical."""
    is_text = declared or column.dtype.kind in "Ob"
    labels = as_categories(column, literal=True) if is_text else column
    if (absent := labels.isna() | (is_text and not declared and labels.str.lower().isin(NO_LABEL))).all():
        raise ValueError(f"The table has no row with a value for the target {column.name!r}.")
    if absent.any():
        rank_zero_warn(
            f"{absent.sum()} of {len(column)} rows are left out, first row {absent.idxmax()}: their {column.name!r} "
            "is empty or reads like 'NA'. If such a text is a class, add the target to categorical."
        )
    if declared:
        return labels[~absent].astype(object)
    labels, (values, notation) = labels[~absent], interpret(column[~absent], decimal)
    if values.dtype == "category" or (notation.get("unit", "").isalpha() and values.nunique() <= FEW_VALUES):
        return refuse_misspelt_labels(labels.astype(object))
    refuse(labels, values.isna(), "is no number, like the rest of the target. Correct it")
    return values.astype("int64") if (values == values.round()).all() and values.abs().max() < 2**53 else values


def _refuse_totals(table: DataFrame) -> None:
    first_cells = table.iloc[:, 0]
    if str(last := first_cells.iloc[-1]).strip(" :").lower() in _TOTALS and (first_cells == last).sum() == 1:
        refuse(first_cells, first_cells == last, "starts a row that seems to sum up the others. Remove it")


def _is_usable(column: Series) -> bool:
    """Whether a column can generalize. Row numbers cannot, nor can text that hardly ever repeats, such as names."""
    name, distinct, is_text = str(column.name), column.nunique(), column.dtype == "category"
    if is_text and distinct > max(FEW_VALUES, column.count() / 2):
        reason = f"holds text that seldom repeats, such as {column.dropna().iloc[0]!r}. Add it to categorical"
    elif _IDENTIFIER.search(name) and distinct == len(column) > FEW_VALUES:
        reason = "seems to number the rows, which in a sorted table gives the target away. Rename it"
    else:
        if is_text and (alike := near_duplicates(column.cat.categories)):
            rank_zero_warn(f"Column {name!r} has values that differ only in case or a full stop: {alike}.")
        return distinct > 0
    rank_zero_warn(f"Column {name!r} is left out: it {reason} to use it, or add it to drop.")
    return False
