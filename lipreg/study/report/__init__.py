"""The files that people read: a spreadsheet, a page and its figures."""

from lipreg.study.report.page import write_page
from lipreg.study.results import Results

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write(results: Results) -> None:
    runs = results.runs.replace({"method": {"None": "No regularizer"}})  # pandas would read "None" as a missing value
    runs.map(_as_text).to_csv(results.path / "runs.csv", index=False, float_format="%.8g")
    write_page(results)


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from taking text for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell
