"""The files that people read: a spreadsheet, a page and its figures."""

from lipreg.files import csv_text, write_whole
from lipreg.study.report.page import write_page
from lipreg.study.tables import Tables


def write(results: Tables) -> None:
    runs = results.runs.replace({"method": {"None": "No regularizer"}})  # pandas would read "None" as a missing value
    write_whole(results.path / "runs.csv", csv_text(runs))
    write_page(results)
