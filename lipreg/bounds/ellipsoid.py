"""A set that holds a tensor's change, when the network's input changes by at most 1 in the l2 norm."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lipreg.norms import Dense

_MAX_WIDTH = 2048  # a wider layer keeps only its radius: its eigendecomposition would take many seconds


@dataclass(frozen=True)
class Ellipsoid:
    """The set of all `radius * u @ axes.T`, or of all `radius * u * gains`, with ||u||_2 <= 1.

    Attributes:
        radius: A bound on the norm of each member.
        axes: A matrix of norm at most 1 that acts on the tensor's last axis. None, the identity, gives a ball.
        gains: In place of `axes`, a factor from 0 to 1 for each entry of the tensor.
    """

    radius: float
    axes: Tensor | None = None
    gains: Tensor | None = None

    def image(self, directions: Tensor) -> Tensor:
        """For each row, a vector whose norm bounds the row's inner product with any member. The map is linear."""
        return self.radius * self._image(directions)

    def after_dense(self, weight: Tensor, norm: float) -> "Ellipsoid":
        """The set's image under a matrix whose l2 norm is `norm`."""
        axes = self._image(weight)
        if axes is not weight:
            norm = min(norm, Dense().norm(axes, 2).item())
        return Ellipsoid(self.radius * norm, axes / norm if norm else None)

    def after_activation(self, low: float, high: float) -> "Ellipsoid":
        """A set that holds the image under any entrywise function whose slopes lie in [low, high].

        This is a step of ECLipsE-Fast (Xu and Sivaranjani, 2024), for any interval of slopes c +- r. The changes obey
        ||dy - c dx|| <= r ||dx||. Adding that inequality to the ellipsoid's own, with the multiplier that keeps the
        longest axis at h = |c| + r times its length, turns each squared axis s in [0, 1] into
        (r + (|c| - r) s) / (h - r s). For ReLU that is 1 / (2 - s), where the product of norms takes 1.
        """
        centre, spread = abs(high + low) / 2, (high - low) / 2
        steepest = centre + spread
        if self.axes is None or len(self.axes) > _MAX_WIDTH or math.isclose(spread, steepest, rel_tol=1e-3):
            return Ellipsoid(self.radius * steepest, gains=self.gains)
        squares, directions = torch.linalg.eigh(self.axes @ self.axes.T)
        squares = squares.clamp(0, 1)
        squares = (spread + (centre - spread) * squares) / (steepest - spread * squares)
        return Ellipsoid(self.radius * steepest, directions * squares.sqrt())

    def _image(self, matrix: Tensor) -> Tensor:
        if self.gains is not None:
            return matrix * self.gains.reshape(-1, matrix.shape[-1]).amax(0)
        if self.axes is None or len(self.axes) != matrix.shape[1]:  # rows that span several axes get the whole ball
            return matrix
        return matrix @ self.axes
