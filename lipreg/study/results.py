"""A study's results, as users meet them."""

from lipreg.study.tables import Tables


class Results(Tables):
    """The results in a study's folder, finished or not. Prints as a table."""

    def write(self) -> None:
        """Make ``runs.csv``, ``report.html`` and ``figures/`` anew from the records."""
        from lipreg.study import report  # imports Matplotlib and TensorBoard

        report.write(self)

    def __str__(self) -> str:
        table = self.table()
        rows = [table.columns.tolist(), *table.to_numpy().tolist()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self.manifest["title"], "", *lines, "", self.caption, *self.problems()])
