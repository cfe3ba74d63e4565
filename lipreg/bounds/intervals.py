"""The least and the greatest slope of a function of one number, proved by interval arithmetic.

The line is cut into cells. On each, the chain rule carries an interval for the value and one for the slope through the
function. The slopes at the cells' midpoints are real ones, so they show how loose those intervals are. A cell whose
interval reaches beyond all of them by more than the tolerance is halved.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_DECADES = 50  # the cells reach 1e50, far beyond float32. A slope that still grows beyond 1e40 counts as unbounded.
_TOLERANCE = 1e-4
_ROUNDS = 40
_MAX_CELLS = 2**16  # halving stops at this many cells. The result is then still sound, but looser than the tolerance.
_ROUNDING = 1e-7  # some of torch's derivatives have a float32 constant in them


@dataclass(frozen=True)
class Interval:
    """For each cell, a range of numbers. NaN stands for one that is not known."""

    low: Tensor
    high: Tensor

    @classmethod
    def around(cls, *points: Tensor) -> "Interval":
        """The smallest interval that holds all the points."""
        stacked = torch.stack(torch.broadcast_tensors(*points))
        return cls(stacked.amin(0), stacked.amax(0))

    def __add__(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def __mul__(self, other: "Interval") -> "Interval":
        return Interval.around(*(a * b for a in (self.low, self.high) for b in (other.low, other.high)))


class Enclosure(NamedTuple):
    """Where a function's values and slopes lie on each cell."""

    value: Interval
    slope: Interval

    @classmethod
    def constant(cls, value: Tensor) -> "Enclosure":
        """A function that does not vary."""
        return cls(Interval(value, value), Interval.around(torch.zeros_like(value)))

    def plus(self, other: "Enclosure") -> "Enclosure":
        """The sum of two functions."""
        return Enclosure(self.value + other.value, self.slope + other.slope)

    def times(self, other: "Enclosure") -> "Enclosure":
        """The product of two functions."""
        return Enclosure(self.value * other.value, self.slope * other.value + self.value * other.slope)

    def scaled(self, factor: float) -> "Enclosure":
        """A multiple of the function."""
        return self.times(Enclosure.constant(self.value.low.new_tensor(factor)))

    def maximum(self, other: "Enclosure") -> "Enclosure":
        """The larger of two functions. Where either may be the larger, it may have the slope of either."""
        mine, theirs = self.value.low >= other.value.high, other.value.low >= self.value.high
        ends = [(self.slope.low, other.slope.low), (self.slope.high, other.slope.high)]
        slopes = [slope for a, b in ends for slope in (b.where(theirs, a), a.where(mine, b))]
        value = Interval(self.value.low.maximum(other.value.low), self.value.high.maximum(other.value.high))
        return Enclosure(value, Interval.around(*slopes))

    def then(self, function: Callable[[Tensor], Tensor], *turns: float) -> "Enclosure":
        """`function` applied to this one. Between the points `turns`, it and its slope must each be monotonic."""
        low, high = self.value.low, self.value.high
        finite = filter(math.isfinite, turns)  # a clamp may be open at one end
        beside = [turn + side * max(abs(turn) * 1e-15, 1e-300) for turn in finite for side in (-1, 0, 1)]
        return self._through(function, [low, high, *(low.new_tensor(point).clamp(low, high) for point in beside)])

    def then_periodic(self, function: Callable[[Tensor], Tensor]) -> "Enclosure":
        """The sine or cosine of this function."""
        near = self.value.low.abs() < 1e6  # beyond that, rounding blurs the phase
        low, high = self.value.low.where(near, self.value.low * 0), self.value.high.where(near, 2 * math.pi)
        turns = [((low / (math.pi / 2)).ceil() + quarter) * (math.pi / 2) for quarter in range(4)]
        return self._through(function, [low, high, *(turn.clamp(low, high) for turn in turns)])

    def _through(self, function: Callable[[Tensor], Tensor], extremes: list[Tensor]) -> "Enclosure":
        """The chain rule, for a function that takes its extreme values and slopes at these points."""
        with torch.enable_grad():
            points = torch.stack(extremes).requires_grad_()
            values = function(points)
        (slopes,) = torch.autograd.grad(values, points, torch.ones_like(values))
        return Enclosure(Interval.around(*values.detach()), Interval.around(*slopes) * self.slope)


def slope_range(function: Callable[[Enclosure, Tensor], Enclosure], variants: int) -> tuple[float, float] | None:
    """The least and the greatest slope over all variants of a function, or None if the slopes are unbounded.

    Args:
        function: Takes the cells, and for each cell the index of the variant to evaluate on it.
        variants: The number of variants.
    """

    def slopes(low: Tensor, high: Tensor, variant: Tensor) -> tuple[Tensor, Tensor]:
        value, slope = function(Enclosure(Interval(low, high), Interval.around(torch.ones_like(low))), variant)
        unknown = (value.low + value.high + slope.low + slope.high).isnan()
        return slope.low.masked_fill(unknown, -math.inf), slope.high.masked_fill(unknown, math.inf)

    powers = torch.logspace(-_DECADES, _DECADES, 2 * _DECADES + 1, dtype=torch.float64)
    edges = torch.cat([-powers.flip(0), powers.new_zeros(1), powers])
    low, high = edges[:-1].repeat(variants), edges[1:].repeat(variants)
    variant = torch.arange(variants).repeat_interleave(len(edges) - 1)
    met = powers[:0]  # the least and the greatest slope at the midpoints up to 1e40
    far = 0.0  # the steepest slope at the midpoints beyond that
    settled: list[Tensor] = []
    for round_ in range(_ROUNDS):
        middle = (low + high) / 2
        at_middle = torch.stack(slopes(middle, middle, variant))
        if not at_middle.isfinite().all():
            return None
        outer = middle.abs() > 10 ** (0.8 * _DECADES)
        far = max(far, at_middle.where(outer, 0).abs().max().item())
        met = torch.stack(torch.cat([met, at_middle[:, ~outer].flatten()]).aminmax())
        steepest = met.abs().max().item()
        if round_ == 0 and far > 1e3 * steepest:  # the slope grows with x, and halving cannot change that
            return None
        least, greatest = slopes(low, high, variant)
        unsure = (least < met[0] - _TOLERANCE * steepest) | (greatest > met[1] + _TOLERANCE * steepest)
        unsure &= round_ < _ROUNDS - 1 and bool(unsure.sum() <= _MAX_CELLS)
        settled += [least[~unsure], greatest[~unsure]]
        if not unsure.any():
            break
        low, middle, high, variant = low[unsure], middle[unsure], high[unsure], variant[unsure]
        low, high, variant = torch.cat([low, middle]), torch.cat([middle, high]), variant.repeat(2)
    lowest, highest = map(float, torch.cat(settled).aminmax())
    if far > 1.01 * steepest or not math.isfinite(highest - lowest):
        return None
    return lowest - _ROUNDING * steepest, highest + _ROUNDING * steepest
