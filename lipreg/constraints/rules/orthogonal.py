"""Keep every singular value of a dense layer at the bound."""

import math

from torch import Tensor

from lipreg.norms import orthogonalize_, remove_stretch_

from .base import Group, Member, Rule


class Orthogonal(Rule):
    def convert_gradient(self, member: Member, gradient: Tensor, weight: Tensor) -> None:
        """Project the gradient on the tangent space of the orthogonal matrices."""
        if gradient.is_sparse:  # the projection would be dense; orthogonalizing after the update is enough
            return
        operator = member.tracker.operator
        with operator.editing(gradient) as matrix:
            remove_stretch_(matrix, operator.wide(weight), member.bound)

    def after_update(self, group: Group, weights: list[Tensor]) -> Tensor:
        return _orthogonalize(group, weights, tolerance=1e-3 if self.strict else 2e-2)

    def settle(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        _orthogonalize(group, weights, tolerance=0)


def _orthogonalize(group: Group, weights: list[Tensor], tolerance: float) -> Tensor:
    errors = []
    for member, weight in zip(group.members, weights, strict=True):
        with member.tracker.operator.editing(weight) as matrix:
            is_free = member.bound == math.inf
            errors.append(0 if is_free else orthogonalize_(matrix, member.bound * group.margin, tolerance))
    group.replicas.broadcast(weights)
    return group.bounds.new_tensor(errors)
