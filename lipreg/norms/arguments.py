"""The forms in which torch accepts a convolution's or a pool's settings, each brought to one value per axis."""

from collections.abc import Sequence

Widths = tuple[tuple[int, int], ...]
"""For each axis, the amounts of padding before and after."""


def per_axis(setting: int | Sequence[int], axes: int) -> tuple[int, ...]:
    """A setting such as a stride, which may be given once for all axes."""
    values = tuple(setting) if isinstance(setting, Sequence) else (setting,)
    return values * (axes // len(values))


def zero_padding(padding: str | int | Sequence[int], kernel_size: Sequence[int], dilation: Sequence[int]) -> Widths:
    """A convolution's ``padding`` argument: numbers, ``"same"`` or ``"valid"``."""
    if not isinstance(padding, str):
        return tuple((width, width) for width in per_axis(padding, len(kernel_size)))
    totals = [step * (taps - 1) * (padding == "same") for taps, step in zip(kernel_size, dilation, strict=True)]
    return tuple((total // 2, total - total // 2) for total in totals)


def padding_by_axis(amounts: Sequence[int]) -> Widths:
    """The argument of ``F.pad``, which starts with the last axis."""
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
