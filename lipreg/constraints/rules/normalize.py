"""Spectral normalization in place.

Outside the optimizer's step, the module holds ``N = c W / sigma(W)``. Backward turns the gradient of ``N`` into that of
``W``; the weight is scaled back to ``W`` for the update, and normalized again after it. The state is ``gain``, which is
``sigma / c``, and a ``sample`` of the entries of ``N``, to detect a weight that was loaded or otherwise replaced.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lipreg.internals.torch import foreach_copy_, foreach_div_, foreach_mul_
from lipreg.norms import inner_product, sampled, without_autocast

from .base import Group, Member, Rule

_REPLACED = 0.3  # a weight whose sample moved by more than this share counts as replaced; SAM and Lookahead move less
_LEAST_GAIN = 1e-12  # under weight decay a smaller gain would overflow the gradient of W; the floor does not change N


@dataclass(frozen=True)
class Normalize(Rule):
    """With ``is_approximate``, settling trusts the quick estimate of an unedited weight, as Miyato's method does."""

    is_approximate: bool = False
    state_keys, normalizes = ("gain", "sample"), True

    def convert_gradient(self, member: Member, gradient: Tensor, weight: Tensor) -> None:
        """``G <- (G - <G, N> u v^T / c) * c / sigma``. Until a convolution's size is known, sigma is a constant."""
        if estimate := member.tracker.estimate:
            with without_autocast(weight):
                estimate.add_direction_(gradient, inner_product(gradient, weight), -1 / member.bound)
        gradient.div_(member.state["gain"])

    def before_update(self, group: Group, weights: list[Tensor]) -> None:
        gains = _gains(group, weights).unbind()
        foreach_copy_([member.state["gain"] for member in group.members], gains)
        # Should the update fail, a sample of zeros marks the weight as replaced, so it is taken for W and not for N.
        foreach_mul_([member.state["sample"] for member in group.members], 0)
        foreach_mul_(weights, gains)

    def after_update(self, group: Group, weights: list[Tensor]) -> Tensor:
        previous = torch.stack([member.state["gain"] for member in group.members]).mul_(group.bounds)
        previous.nan_to_num_(posinf=0)  # a layer that is left free has an infinite bound
        _normalize(group, weights, norms := group.follow(weights, previous=previous))
        return norms

    def settle(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        if weights[0].dtype.itemsize < 4:
            raise ValueError(
                f"Spectral normalization needs float32 or float64 weights, and {group.members[0].layer.name!r} has "
                f"{weights[0].dtype}: scaling them back and forth at each step would make them drift. Use mixed "
                "precision, such as 'bf16-mixed', or a projection with p=2."
            )
        _normalize(group, weights, norms, earlier=_gains(group, weights))

    def settle_unsized(self, group: Group, weights: list[Tensor], norms: Tensor) -> None:
        """A relative scale needs the norm at the real input size, so until then its weights stay as they are."""
        self.settle(group, weights, group.bounds if group.members[0].is_relative else norms)

    def unsized_factor(self, member: Member) -> Tensor | float:
        return member.state.get("gain", 1)

    def is_settled(self, member: Member, weight: Tensor) -> bool:
        if self.is_approximate and (estimate := member.tracker.estimate) and member.state:
            return abs(estimate.value(weight).item() / member.bound - 1) < 1e-3
        return super().is_settled(member, weight)


def _gains(group: Group, weights: list[Tensor]) -> Tensor:
    """``sigma / c`` for each weight. It is 1 for a weight that was replaced, whose entries are taken as ``W``."""
    now = torch.stack([sampled(weight) for weight in weights])
    for member, sample in zip(group.members, now, strict=True):
        if "sample" not in member.state:
            member.state = {"gain": sample.new_ones(()), "sample": sample.clone()} | member.state
    then = torch.stack([member.state["sample"] for member in group.members])
    replaced = vector_norm(now - then, torch.inf, 1) > _REPLACED * vector_norm(then, torch.inf, 1)
    return torch.stack([member.state["gain"] for member in group.members]).masked_fill_(replaced, 1)


def _normalize(group: Group, weights: list[Tensor], norms: Tensor, earlier: Tensor | None = None) -> None:
    gains = norms / group.bounds
    gains.masked_fill_(gains == 0, 1)
    foreach_div_(weights, gains.unbind())
    gains = (gains if earlier is None else gains * earlier).clamp_min_(_LEAST_GAIN)
    foreach_copy_([member.state["gain"] for member in group.members], gains.unbind())
    foreach_copy_([member.state["sample"] for member in group.members], [sampled(weight) for weight in weights])
