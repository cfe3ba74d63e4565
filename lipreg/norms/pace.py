"""How much effort it takes to keep up with one layer's l2 norm."""

from dataclasses import dataclass

_LONGEST_GAP = 32
_MOST_STEPS = 16
_WARM_UP = 15  # the first updates say little of later ones, and a CUDA graph may be captured from one of them
_TOO_LARGE = 0.02  # a miss that calls for more effort: well inside the 5% that is promised, since it is only sampled
_SMALL = 0.007  # a miss that would still be acceptable if it doubled
_QUIET = 0.002  # a drift in one update that may go unwatched for several


@dataclass
class Pace:
    """Each update gets a quick estimate. Now and then an *audit* finds what that missed, and adjusts the effort.

    The effort depends on the count of updates and on the weights alone, so a resumed run goes on exactly.

    Attributes:
        steps: The effort of a quick estimate, in Lanczos steps. With 0, the vectors stay as they are between audits.
        gap: Updates from one audit to the next. It is a power of two, so that the audits of all layers coincide.
        updates: The number of updates so far.
    """

    steps: int = 2
    gap: int = 1
    updates: int = 0

    def count_update(self) -> bool:
        """Return whether this update is to be audited."""
        self.updates += 1
        return self._is_audit(self.gap)

    def adjust(self, miss: float, drift: float) -> None:
        """Take in an audit's findings, as shares of the norm.

        Args:
            miss: The error that was left after the quick estimate.
            drift: The error that the update caused, before the quick estimate.
        """
        if not miss <= _TOO_LARGE:
            self.gap = max(1, self.gap // (2 if miss <= 2 * _TOO_LARGE else 8))
            if self.steps or self.gap < 4:
                self.steps = min(_MOST_STEPS, max(2, 2 * self.steps))
        elif self.steps and drift <= _QUIET and self.updates >= _WARM_UP and self._is_audit(4):
            self.steps, self.gap = 0, 4
        elif miss <= _SMALL:
            if self.steps > 2 and self.gap >= 8:
                self.steps //= 2
            elif self.gap < _LONGEST_GAP and self._is_audit(2 * self.gap):
                self.gap *= 2

    def _is_audit(self, gap: int) -> bool:
        return (self.updates + 1) % gap == 0
