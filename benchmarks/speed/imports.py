"""The cost of importing lipreg."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.speed.harness import Contenders, Row, adds


def _interpreters(statement: str) -> Contenders:
    run = partial(subprocess.run, check=True)
    return {
        "lipreg": partial(run, [sys.executable, "-c", f"import lightning; {statement}"]),
        "import lightning": partial(run, [sys.executable, "-c", "import lightning"]),
    }


def rows() -> Iterator[Row]:
    for statement in ("import lipreg", "from lipreg import *"):
        yield Row("import", statement, partial(_interpreters, statement), (adds("import lightning", 0.1),), 3, False)
