"""One rule for each operation. A rule turns a `Call` into a `Step`, or raises `NoBound`."""

from lipreg.bounds.rules import entrywise, layers, movement, pooling  # noqa: F401  (importing registers the rules)
from lipreg.bounds.rules.call import Call, NoBound, rule, translate

__all__ = ["Call", "NoBound", "rule", "translate"]
