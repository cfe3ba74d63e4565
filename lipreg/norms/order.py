"""The order ``p`` of a norm, and its names."""

import math

Order = int | float | str

NORMS = {"l1": 1.0, "l2": 2.0, "linf": math.inf}
"""Each order by the name that it has in tags, columns and options."""


def as_order(p: Order) -> float:
    """Return ``p`` as ``1.0``, ``2.0`` or ``math.inf``."""
    for order in NORMS.values():
        if p in (order, f"{order:g}") and not isinstance(p, bool):
            return order
    raise ValueError(f"p must be 1, 2 or 'inf', got {p!r}.")


def order_name(p: Order) -> str:
    """Return ``"l1"``, ``"l2"`` or ``"linf"``."""
    return f"l{as_order(p):g}"


def order_label(p: Order) -> str:
    """The name in running text and in figures: ``"l1"``, ``"l2"`` or ``"l-inf"``."""
    return order_name(p).replace("inf", "-inf")
