"""The files that people read: two spreadsheets, a page with its figures, and a dashboard."""

from lipreg.files import csv_text, write_whole
from lipreg.study.events import write_dashboard
from lipreg.study.report.page import write_page
from lipreg.study.tables import Tables

RENAMED = {"None": "No regularizer"}  # pandas would read "None" as a missing value


def write(results: Tables) -> None:
    for name, table in (("runs", results.runs), ("gains", results.gains)):
        write_whole(results.path / f"{name}.csv", csv_text(table.replace({"method": RENAMED, "baseline": RENAMED})))
    write_page(results)
    write_dashboard(results)
