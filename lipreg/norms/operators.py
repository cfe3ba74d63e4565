"""How a weight acts on a layer's input. An operator holds no weight: its methods take one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from typing_extensions import override

from lipreg.internals.torch import AnyBatchNorm, foreach_abs_, foreach_add, foreach_div, foreach_sqrt_

from .kernels import absolute_sums, times
from .order import Order, as_order
from .precision import at_least_single, widened, without_autocast
from .spectrum import as_wide, spectral_norm

Size = tuple[int, ...]
"""The length of an input along each spatial axis."""


class Operator(ABC):
    """The linear part of a layer.

    Attributes:
        is_diagonal: Whether it only multiplies each entry by a gain, so that its l1, l2 and l-infinity norms are equal.
    """

    is_diagonal = False

    @property
    def spatial_axes(self) -> int:
        """The number of axes along which it convolves. With none, its norms are the same on inputs of any size."""
        return 0

    @property
    def lacks_size(self) -> bool:
        """Whether its l2 norm depends on an input size that it has not been given."""
        return False

    def at(self, shape: Sequence[int]) -> Self:
        """The operator on inputs of this shape."""
        return self

    def deciding_sizes(self, sizes: Iterable[Size]) -> tuple[Size, ...]:
        """The few input sizes that must be measured to find the largest l2 norm over all of ``sizes``."""
        return ()

    def on_sizes(self, sizes: Iterable[Size]) -> Any:
        """An operator whose norm is this one's largest over ``sizes``. If ``sizes`` is empty, this operator."""
        return self

    def norm(self, weight: Tensor, p: Order) -> Tensor:
        """The operator norm in float64; an upper bound where it is not exact."""
        weight, order = widened(weight.detach()), as_order(p)
        if not weight.numel():
            return weight.new_zeros(())
        if order == 2 and not self.is_diagonal and weight.isfinite().all():
            return self._l2_norm(weight)
        return self.line_norms(weight, order).max()

    def blocks(self, weight: Tensor) -> Tensor:
        """A view of the weight whose shape broadcasts with the result of `line_norms`."""
        return weight

    def line_norms_of(self, operators: Sequence["Operator"], weights: Sequence[Tensor], p: float) -> Sequence[Tensor]:
        """`line_norms` for several operators, all of them diagonal or none."""
        return [operator.line_norms(weight, p) for operator, weight in zip(operators, weights, strict=True)]

    def statistics(self) -> list[Tensor]:
        """The running statistics on which the norm depends. Only BatchNorm's gain has any."""
        return []

    def matrix_ratio(self, matrix: Tensor, transposed: bool, p: float) -> float:
        """The most by which the norm of ``matrix``, which is the weight or its transpose, can exceed this norm."""
        return math.inf

    @abstractmethod
    def line_norms(self, weight: Tensor, p: float) -> Tensor:
        """Absolute sums of the operator's columns (``p = 1``) or rows, one for each channel."""

    def _l2_norm(self, weight: Tensor) -> Tensor:
        raise NotImplementedError


class VectorOperator(Operator):
    """An operator that can be applied to flat vectors, which is all that an iterative estimate needs."""

    def capped(self) -> Self:
        """A cheaper operator with nearly the same l2 norm, for a convolution on a large or unknown input."""
        return self

    def laid_out(self, weight: Tensor) -> Tensor:
        """The weight in the memory order in which a run of products is quickest."""
        return weight

    def as_dense(self) -> "Dense | None":
        """The product with one matrix that has the same singular values, if there is one."""
        return None

    def flattened(self) -> "VectorOperator":
        """The product with the weight taken as a matrix. For most convolutions, its norm is not an upper bound."""
        return self

    def explicit_matrix(self, weight: Tensor) -> Tensor | None:
        """The operator's matrix or its transpose, or None if that is too large to build."""
        return None

    @abstractmethod
    def input_dimension(self, weight: Tensor) -> int:
        """The length of the vectors that the operator acts on."""

    @abstractmethod
    def output_dimension(self, weight: Tensor) -> int:
        """The length of the vectors that it returns."""

    @abstractmethod
    def apply(self, weight: Tensor, v: Tensor) -> Tensor:
        """Return ``A v``."""

    @abstractmethod
    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor:
        """Return ``A^T u``."""

    @abstractmethod
    def add_outer_(self, target: Tensor, u: Tensor, v: Tensor, alpha: float = 1) -> None:
        """Add ``alpha`` times the gradient of ``<u, A v>`` with respect to the weight to ``target``."""


@dataclass(frozen=True)
class Dense(VectorOperator):
    """A matrix product. The weight's ``output_axis`` counts the outputs, and all its other axes the inputs."""

    output_axis: int = 0

    def matrix(self, weight: Tensor) -> Tensor:
        """The weight as (outputs, inputs). For a weight with more than two axes, this may be a copy."""
        if weight.ndim == 2:
            return weight.T if self.output_axis else weight
        return weight.movedim(self.output_axis, 0).flatten(1)

    def wide(self, weight: Tensor) -> Tensor:
        """The matrix or its transpose, whichever has fewer rows, in float32 or better."""
        return as_wide(self.matrix(weight).to(at_least_single(weight.dtype)))

    @contextmanager
    def editing(self, weight: Tensor) -> Iterator[Tensor]:
        """Yield `wide`, with autocast off. If it is a copy, it is written back to the weight afterwards."""
        with without_autocast(weight):
            yield (wide := self.wide(weight))
        if wide.data_ptr() != weight.data_ptr():
            target = weight.movedim(self.output_axis, 0)
            target.copy_((wide if len(wide) == len(target) else wide.T).reshape(target.shape))

    @override
    def as_dense(self) -> Self:
        return self

    def with_scaled_outputs(self, weight: Tensor, gain: Tensor) -> Tensor:
        """The weight that multiplies each output by its entry of ``gain``."""
        return (weight.movedim(self.output_axis, -1) * gain).movedim(-1, self.output_axis)

    @override
    def matrix_ratio(self, matrix: Tensor, transposed: bool, p: float) -> float:
        if p == 2 or transposed == bool(self.output_axis % 2):
            return 1.0
        # Rows and columns have swapped roles. No entry exceeds this norm, and a line sums this many entries.
        return matrix.shape[0 if p == 1 else 1]

    @override
    def explicit_matrix(self, weight: Tensor) -> Tensor:
        return self.matrix(weight)

    @override
    def line_norms(self, weight: Tensor, p: float) -> Tensor:
        if weight.ndim == 2:
            return absolute_sums(weight, rows=(p == math.inf) != bool(self.output_axis))
        axes = [axis for axis in range(weight.ndim) if (axis != self.output_axis) == (p == math.inf)]
        return torch.linalg.vector_norm(weight, 1, axes, keepdim=True, dtype=at_least_single(weight.dtype))

    @override
    def _l2_norm(self, weight: Tensor) -> Tensor:
        return spectral_norm(self.matrix(weight))

    @override
    def input_dimension(self, weight: Tensor) -> int:
        return weight.numel() // self.output_dimension(weight)

    @override
    def output_dimension(self, weight: Tensor) -> int:
        return weight.shape[self.output_axis]

    @override
    def apply(self, weight: Tensor, v: Tensor) -> Tensor:
        return times(v, self.matrix(weight).T)

    @override
    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor:
        return times(u, self.matrix(weight))

    @override
    def add_outer_(self, target: Tensor, u: Tensor, v: Tensor, alpha: float = 1) -> None:
        target = target.movedim(self.output_axis, 0) if self.output_axis else target
        if target.ndim == 2:
            target.addr_(u, v, alpha=alpha)
        else:
            target.addcmul_(u.view(-1, *[1] * (target.ndim - 1)), v.view(target.shape[1:]), value=alpha)


@dataclass(frozen=True)
class Diagonal(Operator):
    """A gain for each entry, as at the end of LayerNorm."""

    is_diagonal = True

    @override
    def line_norms(self, weight: Tensor, p: float) -> Tensor:
        return weight.to(at_least_single(weight.dtype)).abs()


@dataclass(frozen=True)
class Gain(Diagonal):
    """BatchNorm in eval mode: the diagonal matrix ``gamma / sqrt(running_var + eps)``, Gouk's Eq. 16."""

    batch_norm: AnyBatchNorm

    @override
    def statistics(self) -> list[Tensor]:
        """The running variance, looked up each time because moving a module replaces its buffers."""
        if self.batch_norm.running_var is None:
            raise ValueError("A BatchNorm layer without running statistics has no operator norm.")
        return [self.batch_norm.running_var]

    @override
    def line_norms(self, weight: Tensor, p: float) -> Tensor:
        return self.line_norms_of([self], [weight], p)[0]

    @override
    def line_norms_of(self, operators: Sequence[Any], weights: Sequence[Tensor], p: float) -> Sequence[Tensor]:
        device, dtype = weights[0].device, at_least_single(weights[0].dtype)
        variances = [gain.statistics()[0] for gain in operators]
        if variances[0].dtype != dtype or variances[0].device != device:
            # Move and cast in separate calls: in one, they give zeros on Apple's GPUs.
            variances = [(widened(each) if dtype == torch.float64 else each).to(device).to(dtype) for each in variances]
        deviations = foreach_add(variances, [gain.batch_norm.eps for gain in operators])
        foreach_sqrt_(deviations)
        gains = foreach_div(list(weights), deviations)
        foreach_abs_(gains)
        return gains


def batch_norm_gain(gamma: Tensor, variance: Tensor, eps: float) -> Tensor:
    """The signed factor by which BatchNorm multiplies each channel in eval mode."""
    return gamma / (variance + eps).sqrt_()
