"""Reporting weights that are no longer finite, without making each step wait for the device."""

import math
from collections.abc import Sequence

from torch import Tensor

from lipreg.checks import abridged

_STEPS_BETWEEN_CHECKS = 200


class DivergenceWatch:
    """Keeps the norms that recent steps computed anyway, and reads them back every 200 steps."""

    def __init__(self, steps: int = 0) -> None:
        self.steps = steps
        self._unread: list[tuple[int, Sequence[str], Tensor]] = []

    def count_step(self) -> None:
        if self._unread and self.steps - self._unread[0][0] >= _STEPS_BETWEEN_CHECKS:
            self.check()
        self.steps += 1

    def record(self, names: Sequence[str], norms: Tensor) -> None:
        self._unread.append((self.steps, names, norms))

    def check(self) -> None:
        """Raise for the first step at which a norm was NaN or infinite."""
        unread, self._unread = self._unread, []
        for step, names, norms in unread:
            if lost := [repr(name) for name, norm in zip(names, norms.tolist(), strict=True) if not norm < math.inf]:
                when = f"after optimizer step {step}" if step else "before the first step"
                raise FloatingPointError(
                    f"The weights of layer {abridged(lost, 4)} were NaN or infinite {when}. "
                    "Look for NaN in the data or the loss, or lower the learning rate."
                )
