"""A convolution as a linear operator."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F
from typing_extensions import override

from lipreg.internals.torch import AnyConvolution, explicit_padding

from .arguments import padding_by_axis, per_axis, zero_padding
from .axis import Axis
from .direct_sum import DirectSum
from .fourier import fourier_bound
from .kernels import absolute_sums
from .operators import Dense, Size, VectorOperator
from .spectrum import spectral_norm

_EXPLICIT_INPUTS = 1024  # up to this many input values, the explicit matrix is cheap, and exact
_EXPLICIT_ELEMENTS = 2**23


@dataclass(frozen=True)
class Convolution(VectorOperator):
    """A convolution or its transpose, in one to three dimensions.

    The l1 and l-infinity norms are Gouk's Eq. 12 and 13, times the copies of a pixel that the padding makes.

    Attributes:
        padding: For each axis, the amounts before and after.
        size: The input's spatial size. Without it, a norm holds for every size, and the operator cannot be applied.
    """

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    padding_mode: str = "zeros"
    transposed: bool = False
    output_padding: tuple[int, ...] = ()
    size: tuple[int, ...] | None = None
    _sources: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, module: AnyConvolution) -> Self:
        """The operator of a torch layer."""
        kernel_size = per_axis(module.kernel_size, axes := len(explicit_padding(module)) // 2)
        dilation = per_axis(module.dilation, axes)
        # Models are often edited by assigning to `padding`. torch reads that attribute for zero padding only. For the
        # other modes it uses the amounts that it stored when the layer was built.
        padding = (
            zero_padding(module.padding, kernel_size, dilation)
            if module.padding_mode == "zeros"
            else padding_by_axis(explicit_padding(module))
        )
        return cls(
            kernel_size=kernel_size,
            stride=per_axis(module.stride, axes),
            padding=padding,
            dilation=dilation,
            groups=module.groups,
            padding_mode=module.padding_mode,
            transposed=module.transposed,
            output_padding=per_axis(module.output_padding, axes),
        )

    @property
    @override
    def spatial_axes(self) -> int:
        return len(self.kernel_size)

    @property
    @override
    def lacks_size(self) -> bool:
        return self.size is None

    @override
    def at(self, shape: Sequence[int]) -> Self:
        """The operator on inputs whose shape ends with the spatial size."""
        size = tuple(shape[-len(self.kernel_size) :])
        smallest = tuple(axis.smallest_size for axis in self.axes)
        if len(size) != len(smallest) or any(n < least for n, least in zip(size, smallest, strict=True)):
            raise ValueError(f"This convolution needs a spatial size of at least {smallest}, got shape {tuple(shape)}.")
        return replace(self, size=size)

    @override
    def capped(self) -> Self:
        """The operator on a smaller input, whose l2 norm is lower by at most 0.25% for each axis."""
        return self.at([axis.capped_size for axis in self.axes])

    @property
    def grows_with_size(self) -> bool:
        """Whether a larger input never has a smaller l2 norm.

        With zero padding, the matrix for a smaller input is part of that for a larger one. Other modes break that.
        """
        return self.padding_mode == "zeros" or not any(map(any, self.padding))

    @override
    def deciding_sizes(self, sizes: Iterable[Size]) -> tuple[Size, ...]:
        sizes = sorted(set(sizes))
        if sizes and self.grows_with_size:
            return (tuple(map(max, zip(*sizes, strict=True))),)
        return tuple(sorted({self.at(size).capped(): size for size in sizes}.values()))

    @override
    def on_sizes(self, sizes: Iterable[Size]) -> VectorOperator:
        parts = tuple(map(self.at, self.deciding_sizes(sizes))) or (self,)
        return parts[0] if len(parts) == 1 else DirectSum(parts)

    @override
    def laid_out(self, weight: Tensor) -> Tensor:
        """Channels last for a wide kernel on a CPU, which convolves one small image up to five times as quickly."""
        is_wide = weight.is_cpu and weight.ndim == 4 and weight.numel() >= 2**20
        return weight.contiguous(memory_format=torch.channels_last) if is_wide else weight

    @override
    def as_dense(self) -> Dense | None:
        """A convolution whose stride equals its kernel is a dense layer on patches."""
        tiles = all(axis.stride == axis.taps == axis.reach + 1 for axis in self.axes)
        return Dense() if tiles and self.groups == 1 and not any(map(any, self.padding)) else None

    @override
    def flattened(self) -> Dense:
        return Dense(output_axis=int(self.transposed))

    @override
    def explicit_matrix(self, weight: Tensor) -> Tensor | None:
        if not self.size or (inputs := self.input_dimension(weight)) > _EXPLICIT_INPUTS:
            return None
        if inputs * self.output_dimension(weight) > _EXPLICIT_ELEMENTS:
            return None
        return self.apply(weight, torch.eye(inputs, dtype=weight.dtype, device=weight.device)).view(inputs, -1)

    def unpadded(self) -> Self:
        """The same convolution without any padding."""
        return replace(self, padding=((0, 0),) * self.spatial_axes, padding_mode="zeros")

    def with_scaled_outputs(self, weight: Tensor, gain: Tensor) -> Tensor:
        """The weight that multiplies each output channel by its entry of ``gain``."""
        channels = (1, -1) if self.transposed else (-1, 1)
        return (self.blocks(weight) * gain.reshape(self.groups, *channels, *[1] * self.spatial_axes)).reshape_as(weight)

    @cached_property
    def axes(self) -> list[Axis]:
        """The geometry along each spatial axis."""
        sizes = self.size or (None,) * len(self.kernel_size)
        return [
            Axis(taps, stride, dilation, before, after, self.padding_mode, self.transposed, size)
            for taps, stride, dilation, (before, after), size in zip(
                self.kernel_size, self.stride, self.dilation, self.padding, sizes, strict=True
            )
        ]

    @override
    def blocks(self, weight: Tensor) -> Tensor:
        return weight.unsqueeze(0) if self.groups == 1 else weight.unflatten(0, (self.groups, -1))

    @override
    def line_norms(self, weight: Tensor, p: float) -> Tensor:
        # A transposed convolution's weight has its input channels first.
        sums = absolute_sums(self.blocks(weight), (p == math.inf) != self.transposed, len(self.kernel_size))
        if p == 1 and self.padding_mode != "zeros":
            return sums * math.prod(axis.copies(per_tap=True) for axis in self.axes)
        return sums

    @override
    def _l2_norm(self, weight: Tensor) -> Tensor:
        if (matrix := self.explicit_matrix(weight)) is not None:
            return spectral_norm(matrix)
        return weight.new_tensor(fourier_bound(self.blocks(weight), self.axes))

    @override
    def input_dimension(self, weight: Tensor) -> int:
        return self._channels(weight) * math.prod(self._size)

    @override
    def output_dimension(self, weight: Tensor) -> int:
        channels = weight.shape[1] * self.groups if self.transposed else weight.shape[0]
        return channels * math.prod(self._output_size)

    @override
    def apply(self, weight: Tensor, v: Tensor) -> Tensor:
        return torch.convolution(self._image(weight, v), weight, None, *self._arguments).flatten()

    @override
    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor:
        image = u.new_empty(1, self._channels(weight), *self._padded_size)
        padded = self._backward(u, image, weight, wrt=0)
        if not self._pads_first:
            return padded.flatten()
        # The adjoint of padding adds each position to the pixel that it copies. Slot 0 collects the zero padding.
        pixels = u.new_zeros(image.shape[1], math.prod(self._size) + 1)
        pixels.index_put_(self._source_index(pixels), padded.flatten(2)[0], accumulate=True)
        return pixels[:, 1:].flatten()

    @override
    def add_outer_(self, target: Tensor, u: Tensor, v: Tensor, alpha: float = 1) -> None:
        target.add_(self._backward(u, self._image(target, v), target, wrt=1), alpha=alpha)

    def _backward(self, u: Tensor, image: Tensor, weight: Tensor, wrt: int) -> Tensor:
        output = u.view(1, -1, *self._output_size)
        wanted = [index == wrt for index in range(3)]
        return torch.ops.aten.convolution_backward(output, image, weight, None, *self._arguments, wanted)[wrt]

    def _channels(self, weight: Tensor) -> int:
        return weight.shape[0] if self.transposed else weight.shape[1] * self.groups

    def _image(self, weight: Tensor, v: Tensor) -> Tensor:
        image = v.reshape(-1, self._channels(weight), *self._size)
        return self._pad(image) if self._pads_first else image

    def _pad(self, image: Tensor) -> Tensor:
        amounts = [amount for pair in reversed(self.padding) for amount in pair]
        return F.pad(image, amounts, "constant" if self.padding_mode == "zeros" else self.padding_mode)

    def _source_index(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """For each padded position, its channel and the number, from 1, of the pixel that it copies."""
        if pixels.device not in self._sources:
            numbers = torch.arange(1, pixels.shape[1], dtype=torch.float64, device="cpu").view(1, 1, *self._size)
            self._sources[pixels.device] = self._pad(numbers).flatten().long().to(pixels.device)
        return torch.arange(len(pixels), device=pixels.device)[:, None], self._sources[pixels.device]

    @property
    def _size(self) -> tuple[int, ...]:
        assert self.size is not None, "only a convolution with an input size can be applied"
        return self.size

    @cached_property
    def _pads_first(self) -> bool:
        """Whether the padding is a step of its own: torch's kernels add only zeros, and as many on both sides."""
        return self.padding_mode != "zeros" or any(before != after for before, after in self.padding)

    @cached_property
    def _padded_size(self) -> list[int]:
        return [n + sum(pair) * self._pads_first for n, pair in zip(self._size, self.padding, strict=True)]

    @cached_property
    def _arguments(self) -> tuple[Sequence[int], Sequence[int], Sequence[int], bool, Sequence[int], int]:
        padding = [0 if self._pads_first else before for before, _ in self.padding]
        output_padding = self.output_padding or (0,) * len(padding)
        return self.stride, padding, self.dilation, self.transposed, output_padding, self.groups

    @cached_property
    def _output_size(self) -> list[int]:
        extras = self._arguments[4] if self.transposed else [0] * self.spatial_axes
        return [axis.outputs(n) + extra for n, axis, extra in zip(self._size, self.axes, extras, strict=True)]
