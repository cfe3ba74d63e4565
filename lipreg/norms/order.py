"""The order ``p`` of a norm."""

import math

Order = int | float | str

_NAMES = {1.0: "l1", 2.0: "l2", math.inf: "linf"}


def as_order(p: Order) -> float:
    """Return ``p`` as ``1.0``, ``2.0`` or ``math.inf``."""
    for order in _NAMES:
        if p in (order, f"{order:g}") and not isinstance(p, bool):
            return order
    raise ValueError(f"p must be 1, 2 or 'inf', got {p!r}.")


def order_name(p: Order) -> str:
    """Return ``"l1"``, ``"l2"`` or ``"linf"``."""
    return _NAMES[as_order(p)]
