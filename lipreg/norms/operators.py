"""How a weight acts on a layer's input. An operator holds no weight: its methods take one."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from typing_extensions import override

from .kernels import absolute_sums, matrix_vector, vector_matrix
from .order import Order, as_order
from .precision import at_least_single, widened
from .spectrum import spectral_norm


class Operator(ABC):
    """The linear part of a layer."""

    def norm(self, weight: Tensor, p: Order) -> Tensor:
        """The operator norm in float64; an upper bound where it is not exact."""
        weight, order = widened(weight.detach()), as_order(p)
        if not weight.numel():
            return weight.new_zeros(())
        if order == 2 and weight.isfinite().all():
            return self._l2_norm(weight)
        return self.line_norms(weight, order).max()

    def blocks(self, weight: Tensor) -> Tensor:
        """The view of the weight with which `line_norms` broadcasts."""
        return weight

    @abstractmethod
    def line_norms(self, weight: Tensor, p: float) -> Tensor:
        """Absolute sums of the operator's columns (``p = 1``) or rows, one for each channel."""

    @abstractmethod
    def _l2_norm(self, weight: Tensor) -> Tensor: ...


class VectorOperator(Operator):
    """An operator that can be applied to flat vectors, which is all that an iterative estimate needs."""

    @abstractmethod
    def input_dimension(self, weight: Tensor) -> int:
        """The length of the vectors that the operator acts on."""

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
    """A matrix product. A weight with more than two axes is flattened around ``output_axis``."""

    output_axis: int = 0

    def matrix(self, weight: Tensor) -> Tensor:
        """The weight as (outputs, inputs)."""
        return weight if weight.ndim == 2 else weight.movedim(self.output_axis, 0).flatten(1)

    @override
    def line_norms(self, weight: Tensor, p: float) -> Tensor:
        return absolute_sums(self.matrix(weight), rows=p == math.inf)

    @override
    def _l2_norm(self, weight: Tensor) -> Tensor:
        return spectral_norm(self.matrix(weight))

    @override
    def input_dimension(self, weight: Tensor) -> int:
        return weight.numel() // weight.shape[self.output_axis]

    @override
    def apply(self, weight: Tensor, v: Tensor) -> Tensor:
        return matrix_vector(self.matrix(weight), v)

    @override
    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor:
        return vector_matrix(u, self.matrix(weight))

    @override
    def add_outer_(self, target: Tensor, u: Tensor, v: Tensor, alpha: float = 1) -> None:
        if target.ndim == 2:
            target.addr_(u, v, alpha=alpha)
        else:
            target = target.movedim(self.output_axis, 0)
            target.addcmul_(u.view(-1, *[1] * (target.ndim - 1)), v.view(target.shape[1:]), value=alpha)


@dataclass(frozen=True)
class Gain(Operator):
    """BatchNorm in eval mode: the diagonal matrix ``gamma / sqrt(running_var + eps)``, Gouk's Eq. 16."""

    batch_norm: _BatchNorm

    @property
    def variance(self) -> Tensor:
        """The running variance, looked up each time because moving a module replaces its buffers."""
        if self.batch_norm.running_var is None:
            raise ValueError("A BatchNorm layer without running statistics has no operator norm.")
        return self.batch_norm.running_var

    @override
    def line_norms(self, weight: Tensor, p: float) -> Tensor:
        variance = self.variance.to(weight.device, at_least_single(weight.dtype))
        return batch_norm_gain(weight, variance, self.batch_norm.eps).abs_()

    @override
    def _l2_norm(self, weight: Tensor) -> Tensor:
        return self.line_norms(weight, 2).max()


def batch_norm_gain(gamma: Tensor, variance: Tensor, eps: float) -> Tensor:
    """The signed factor by which BatchNorm multiplies each channel in eval mode."""
    return gamma / (variance + eps).sqrt_()
