"""The geometry of a convolution along one spatial axis."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Circle(NamedTuple):
    """A circular convolution with a given kernel, along one axis.

    Attributes:
        outputs: The number of outputs around the circle; ``None`` if the input size is not known.
        copies: The most times that the real convolution's matrix repeats one row or column of the circular one's.
            The real norm is at most the square root of this times the circular norm.
    """

    stride: int
    outputs: int | None
    copies: int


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
        """The smallest input size that torch accepts."""
        if self.transposed:
            return 1
        widest = max(self.before, self.after)
        for_padding = {"reflect": widest + 1, "circular": widest}.get(self.padding_mode, 1)
        return max(1, for_padding, self.reach + 1 - self.before - self.after)

    @property
    def capped_size(self) -> int:
        """The size, or a smaller one at which the l2 norm is within 0.25% of its limit for large inputs.

        A wave of the strongest frequency, tapered by a sine window 24 kernels wide, loses no more than that.
        """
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

    def circular_embeddings(self) -> list[Circle]:
        """Circular convolutions whose matrices contain this one's. Any of them may have the smallest norm."""
        if self.padding_mode != "circular" or not (self.before or self.after):
            return [self._around_padding()]
        # On the circle of the input itself, the outputs lie at multiples of this stride.
        stride = math.gcd(self.stride, self.size or 1)
        if self.size is None:
            own = Circle(stride, None, self.copies(per_tap=True))
        else:
            own = Circle(stride, self.size // stride, math.ceil(self.outputs(self.size) * stride / self.size))
        return [own] if stride == self.stride else [own, self._around_padding()]

    def _around_padding(self) -> Circle:
        """The circular convolution whose circle is long enough for the whole padded input."""
        copies = self.copies(per_tap=False)
        if self.size is None:
            return Circle(self.stride, None, copies)
        if self.transposed:
            return Circle(self.stride, self.size + self.reach // self.stride, copies)
        # The two ends of the input meet on the circle, so one run of zeros pads both.
        shared_zeros = min(self.before, self.after) if self.padding_mode == "zeros" else 0
        period = self.size + self.before + self.after - shared_zeros
        return Circle(self.stride, max(math.ceil(period / self.stride), self.outputs(self.size)), copies)

    def outputs(self, size: int) -> int:
        """The output size for an input size, without a transposed convolution's output padding."""
        if self.transposed:
            return (size - 1) * self.stride + self.reach + 1 - self.before - self.after
        return (size + self.before + self.after - self.reach - 1) // self.stride + 1
