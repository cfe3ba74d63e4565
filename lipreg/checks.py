"""Checks of arguments, and the wording of lists in messages. Every part of the package shares them."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral
from typing import SupportsFloat, TypeVar

T = TypeVar("T")


def number(name: str, value: object, *, zero: bool = False, below: float | None = math.inf) -> float:
    """Return a positive number as a float.

    Args:
        name: What the message calls the value.
        zero: Whether 0 is allowed too.
        below: The value must be smaller than this. With ``None``, infinity is allowed.

    Raises:
        TypeError: If the value is no number.
        ValueError: If it is out of range, or NaN.
    """
    wanted = "a number, 0 or more" if zero else "a positive number"
    if not isinstance(value, SupportsFloat) or isinstance(value, bool | str):
        raise TypeError(f"{name} must be {wanted}, got {value!r}.")
    result = float(value)
    if not (result > 0 or (zero and result == 0)):
        raise ValueError(f"{name} must be {wanted}, got {value!r}.")
    if below is not None and result >= below:
        raise ValueError(f"{name} must be {'finite' if below == math.inf else f'below {below:g}'}, got {value!r}.")
    return result


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return an integer from ``least`` to ``most`` as an int, or raise ValueError."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= (most or math.inf):
        return int(value)
    span = f", {least} or more" if most is None else f" from {least} to {most}"
    raise ValueError(f"{name} must be a whole number{span}, got {value!r}.")


def one_of(name: str, value: T, choices: Collection[object]) -> T:
    """Return the value if it is among the choices, or raise ValueError."""
    if value not in tuple(choices):
        *others, last = map(repr, choices)
        raise ValueError(f"{name} must be {', '.join(others) + ' or ' if others else ''}{last}, got {value!r}.")
    return value


def abridged(items: Iterable[str], most: int = 20) -> str:
    """The first few items and a count of the rest."""
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
