"""A study's results, as users meet them."""

import textwrap

from lipreg.study.tables import Tables

LINE_WIDTH = 110


class Results(Tables):
    """The results in a study's folder, finished or not. Prints as the verdict and a table."""

    def write(self) -> None:
        """Make ``runs.csv``, ``gains.csv``, ``report.html``, ``figures/`` and ``dashboard/`` anew from the records."""
        from lipreg.study import report  # imports Matplotlib and TensorBoard

        report.write(self)

    def __str__(self) -> str:
        table = self.table()
        shared = [name for name in ("Noise", "Seeds") if table[name].nunique() == 1]
        title = "   ".join([self.manifest["title"], *(f"{name}: {table[name].iloc[0]}" for name in shared)])
        table = table.drop(columns=shared)
        rows = [table.columns.tolist(), *table.to_numpy().tolist()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        verdict = [textwrap.fill(sentence, LINE_WIDTH, subsequent_indent="  ") for sentence in self.verdict]
        caption = textwrap.fill(self.caption, LINE_WIDTH)
        return "\n".join([*verdict, "", title, "", *lines, "", caption, *self.problems(), "", self.model_note()])
