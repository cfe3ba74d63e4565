"""Choosing how many Lanczos steps one layer's l2 estimate gets, and how often it is audited.

A *miss* is the relative error of the quick estimate. The *drift* is the relative error that one update adds.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple


class _Effort(NamedTuple):
    steps: int  # Lanczos steps in each update; with 0, the vectors stay as they are between audits
    gap: int  # updates from one audit to the next: a power of two, so that the audits of all layers coincide
    most_drift: float  # the largest drift for which this effort is enough


_LEVELS = (
    _Effort(0, 32, 0.0002),
    _Effort(0, 16, 0.0005),
    _Effort(0, 8, 0.001),
    _Effort(2, 16, 0.004),
    _Effort(4, 8, 0.012),
    _Effort(8, 8, 0.04),
    _Effort(8, 4, 0.1),
    _Effort(12, 2, 0.2),
    _Effort(12, 1, math.inf),
)
_FIRST_AUDITS = (1, 3, 7, 15)  # until the last of these, the effort is not lowered
_ORDINARY_RATE = 0.002  # above this learning rate, the drift is also taken to grow with the square of the movement
_AFTER_A_RISE = 6  # the level that follows a rise of the learning rate
_PATIENCE = 4  # a level is kept for up to this many updates times its square, since a large drift comes in bursts

# These thresholds lie far below the promised 5%, since an audit sees only one update of many.
_NOTABLE_MISS = 0.006
_LARGE_MISS = 0.015


@dataclass
class Pace:
    """Each update gets a quick estimate. Now and then an *audit* finds what that missed, and adjusts the effort.

    The effort depends on the count of updates, the learning rate and the weights alone, so resuming is exact.

    Attributes:
        level: The effort, as an index into the table above.
        updates: The number of updates so far.
        calm_from: The update from which the effort may be lowered.
        audited_at: The update of the last audit.
        sample: Some entries of the weight at that audit, to tell how fast it moves.
        rate: The learning rate.
        lowest_rate: The lowest learning rate since a rise in it last raised the effort.
    """

    level: int = 4
    updates: int = 0
    calm_from: int = _FIRST_AUDITS[-1]
    audited_at: int = 0
    sample: list[float] = field(default_factory=list)
    rate: float = 0.0
    lowest_rate: float = math.inf

    @property
    def steps(self) -> int:
        """The effort of a quick estimate, in Lanczos steps."""
        return _LEVELS[self.level].steps

    def expect(self, rate: float) -> None:
        """Raise the effort at once if the learning rate has doubled, as at a warm restart, ahead of any audit."""
        if rate > 2 * self.lowest_rate:
            self.level, self.calm_from = max(self.level, _AFTER_A_RISE), self.updates + _LEVELS[0].gap
            self.lowest_rate = rate
        self.rate, self.lowest_rate = rate, min(self.lowest_rate, rate)

    def count_update(self) -> bool:
        """Return whether this update is to be audited."""
        self.updates += 1
        return self.updates in _FIRST_AUDITS or (self.updates + 1) % _LEVELS[self.level].gap == 0

    def adjust(self, miss: float, drift: float | None, sample: list[float]) -> None:
        """Set the effort from an audit's findings.

        Args:
            miss: The error that was left after the quick estimate, as a share of the norm.
            drift: Likewise, the error that one update caused. By default the miss is spread over the updates.
            sample: Some entries of the weight, the same at each audit; none if it is too far below its bound to matter.
        """
        elapsed = self.updates - self.audited_at
        former = self.sample if len(self.sample) == len(sample) else sample
        moved = math.dist(sample, former) / (math.hypot(*sample) or 1) / elapsed  # relative change per update
        self.sample, self.audited_at = sample, self.updates
        seen = miss / elapsed if drift is None else drift
        # A direction can also grow unseen below the leading one. That is likely where the entries move fast, and early
        # in training. The constants were fitted on `benchmarks.lag`.
        drift = max(seen, moved / 8, 20 * moved**2 * (self.rate > _ORDINARY_RATE), 0.03 / (self.updates + 15))
        needed = sum(drift > effort.most_drift for effort in _LEVELS)
        if miss > _NOTABLE_MISS:
            needed = max(needed, self.level + (miss > _LARGE_MISS) + (miss > 2 * _LARGE_MISS))
        if needed >= self.level:
            self.level = min(needed, len(_LEVELS) - 1)
            self.calm_from = max(self.calm_from, self.updates + min(_PATIENCE * self.level**2, 2 * self.updates))
        elif self.updates >= self.calm_from:
            self.level = max(needed, self.level - (2 if self.level <= 4 else 1))
            self.calm_from = self.updates + min(_PATIENCE * self.level**2, self.updates) // 2
