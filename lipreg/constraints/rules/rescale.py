"""Gouk's Algorithm 1: shrink the whole layer by the factor by which it exceeds its bound."""

from torch import Tensor

from .base import Group, Rule


class Rescale(Rule):
    def after_update(self, group: Group, weights: list[Tensor]) -> Tensor:
        norms = group.follow(weights)
        group.rescale_(weights, norms)
        return norms

    def settle(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        group.rescale_(weights, norms, settling=True)
