"""The geometry of a convolution along one spatial axis."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    """One axis of a convolution. Where ``size`` is ``None``, every answer holds for all input sizes."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    padding_mode: str
    transposed: bool
    size: int | None

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return (self.taps - 1) * self.dilation

    @property
    def smallest_size(self) -> int:
        """No smaller input has an output."""
        if self.transposed:
            return 1
        widest = max(self.before, self.after)
        for_padding = {"reflect": widest + 1, "circular": widest}.get(self.padding_mode, 1)
        return max(1, for_padding, self.reach + 1 - self.before - self.after)

    @property
    def capped_size(self) -> int:
        """The size, cut down to where the l2 norm is within 0.25% of its limit: the loss to a sine window that wide."""
        cap = self.smallest_size + 24 * self.reach + self.before + self.after
        return cap if self.size is None else min(self.size, cap + (self.size - cap) % self.stride)

    def copies(self, per_tap: bool) -> int:
        """The most copies of one pixel in the padded input, or in the part of it that one tap slides over."""
        if self.padding_mode == "zeros" or not (self.before or self.after):
            return 1
        size = self.size or self.smallest_size  # the smaller the input, the more both ends copy the same pixels
        window = size + self.before + self.after - (self.reach if per_tap else 0)
        if self.padding_mode == "circular":
            return math.ceil(window / size)
        if self.padding_mode == "reflect":
            return 3 if window >= 2 * size - 1 else 2
        return max(max(self.before, self.after) + 1, window if size == 1 else 0)

    def circular_embedding(self) -> tuple[int | None, int]:
        """A circular convolution whose matrix contains this one's.

        Returns:
            Its number of outputs (``None`` if the size is not known), and how often a row or column is repeated.
        """
        if self.padding_mode == "circular" and self.stride == 1:
            return self.size, self.copies(per_tap=True)
        copies = self.copies(per_tap=False)
        if self.size is None:
            return None, copies
        if self.transposed:
            return self.size + self.reach // self.stride, copies
        padded = self.size + self.before + self.after
        outputs = (padded - self.reach - 1) // self.stride + 1
        period = self.size + max(self.before, self.after) if self.padding_mode == "zeros" else padded  # shared zeros
        return max(math.ceil(period / self.stride), outputs), copies
