"""Gouk et al., Figure 3: learning curves of the plain network and WRN-16-4. Its runs are those of Tables 1 and 4."""

import pandas as pd

from benchmarks import gouk_table1, gouk_table4
from benchmarks.experiment import main
from benchmarks.gouk import chosen_records
from lipreg.study import Results

PAPER = "the projection converges as fast as the other methods, but depends more on the drops of the learning rate."

STUDIES = {"Plain": gouk_table1.STUDIES["Plain"], "WRN-16-4": gouk_table4.STUDIES["WRN-16-4"]}


def show(results: Results) -> str:
    records = chosen_records(results)
    curves = pd.DataFrame({method: dict(record["history"]["val/accuracy"]) for method, record in records.items()})
    table = 100 * curves.iloc[::-10].sort_index().rename_axis("validation accuracy in epoch")
    return "\n\n".join([results.manifest["title"], table.round(1).to_string(), f"The paper: {PAPER}"])


if __name__ == "__main__":
    main(__file__, __doc__, STUDIES, show=show)
