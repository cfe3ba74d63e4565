"""One weight applied to several inputs side by side, as a convolution is to inputs of several sizes."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import override

from .operators import VectorOperator


@dataclass(frozen=True)
class DirectSum(VectorOperator):
    """The block-diagonal operator, whose norm is the largest of its parts' norms."""

    parts: tuple[VectorOperator, ...]

    @property
    @override
    def spatial_axes(self) -> int:
        return self.parts[0].spatial_axes

    @override
    def line_norms(self, weight: Tensor, p: float) -> Tensor:
        return torch.stack([part.line_norms(weight, p) for part in self.parts]).amax(0)

    @override
    def _l2_norm(self, weight: Tensor) -> Tensor:
        return torch.stack([part.norm(weight, 2) for part in self.parts]).max()

    @override
    def capped(self) -> "DirectSum":
        return DirectSum(tuple(part.capped() for part in self.parts))

    @override
    def input_dimension(self, weight: Tensor) -> int:
        return sum(part.input_dimension(weight) for part in self.parts)

    @override
    def output_dimension(self, weight: Tensor) -> int:
        return sum(part.output_dimension(weight) for part in self.parts)

    @override
    def apply(self, weight: Tensor, v: Tensor) -> Tensor:
        return torch.cat([part.apply(weight, v[inputs]) for part, _, inputs in self._spans(weight)])

    @override
    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor:
        return torch.cat([part.adjoint(weight, u[outputs]) for part, outputs, _ in self._spans(weight)])

    @override
    def add_outer_(self, target: Tensor, u: Tensor, v: Tensor, alpha: float = 1) -> None:
        for part, outputs, inputs in self._spans(target):
            part.add_outer_(target, u[outputs], v[inputs], alpha)

    def _spans(self, weight: Tensor) -> Iterator[tuple[VectorOperator, slice, slice]]:
        """Each part with its rows and its columns."""
        rows = columns = slice(0, 0)
        for part in self.parts:
            rows = slice(rows.stop, rows.stop + part.output_dimension(weight))
            columns = slice(columns.stop, columns.stop + part.input_dimension(weight))
            yield part, rows, columns
