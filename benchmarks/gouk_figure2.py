"""Gouk et al., Figure 2: each layer's operator norm in the SVHN networks. Its runs are those of Table 3."""

import pandas as pd

from benchmarks.experiment import main
from benchmarks.gouk import chosen_records
from benchmarks.gouk_table3 import STUDIES
from lipreg.study import Results

PAPER = "constrained networks have far smaller norms; dropout lowers nearly all; BatchNorm's often exceed 1,000."


def show(results: Results) -> str:
    tables = []
    for norm in ("l1", "linf"):
        # Dropout shifts the layers' names, so they are lined up by position. BatchNorm's own gains are left out.
        columns = {
            method: [
                value for name, value in record["last"]["norms"][norm].items() if name not in record["batch_norms"]
            ]
            for method, record in chosen_records(results).items()
        }
        tables.append(pd.DataFrame(columns).rename_axis(f"{norm} norm of layer").round(1).to_string())
    return "\n\n".join([results.manifest["title"], *tables, f"The paper: {PAPER}"])


if __name__ == "__main__":
    main(__file__, __doc__, STUDIES, show=show)
