"""One rule for each operation. A rule turns an `Operation` into a `Step`, or raises `NoBound`."""

from lipreg.bounds.rules import entrywise, layers, movement, pooling  # noqa: F401  (importing registers the rules)
from lipreg.bounds.rules.formulas import Formulas
from lipreg.bounds.rules.operation import NoBound, Operation, rule, translate

__all__ = ["Formulas", "NoBound", "Operation", "rule", "translate"]
