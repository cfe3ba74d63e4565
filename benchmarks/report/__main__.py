"""Fill in the page's marked parts, and draw their figures."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from benchmarks import report
from benchmarks.report import gains, gouk, sharma
from benchmarks.report.claims import Section

ROOT = Path(__file__).parents[2]
SECTIONS = gains.SECTIONS | gouk.SECTIONS | sharma.SECTIONS
MARKED = re.compile(r"(?<=<!-- made from )(\S+)\.csv -->\n.*?(?=<!-- end -->)", re.DOTALL)


def section(name: str, results: Path) -> Section:
    """The section made from the files that the name matches. The column ``file`` says which each run is from."""
    files = sorted(results.glob(f"{name}.csv"))
    if not files:
        raise FileNotFoundError(f"{results} has no {name}.csv")
    runs = [pd.read_csv(file, keep_default_na=False, na_values=[""]).assign(file=file.stem) for file in files]
    return SECTIONS[name](pd.concat(runs, ignore_index=True))


def filled(page: str, results: Path) -> str:
    """The page, with a new text between each ``<!-- made from NAME.csv -->`` and ``<!-- end -->``."""
    return MARKED.sub(lambda match: f"{match[1]}.csv -->\n\n{section(match[1], results).text}\n\n", page)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=report.__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs")
    options = parser.parse_args(arguments)
    page = options.docs / "results.md"
    page.write_text(text := filled(page.read_text(), options.results))
    for name in MARKED.findall(text):
        if figure := section(name, options.results).figure:
            figure().savefig(options.docs / "images" / f"{name.removesuffix('-*')}.png", dpi=120)


if __name__ == "__main__":
    main()
