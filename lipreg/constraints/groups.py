"""Batching layers into one call, and gathering the weights that are sharded or merged with an adapter."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lipreg.internals.torch import foreach_mul_
from lipreg.layers import Footprints, Replicas, is_sharded, updating
from lipreg.norms import at_least_single

from .member import Member


class Group:
    """Members that share a rule, a class of tracker, a device and a dtype.

    Attributes:
        tracking: The class of the trackers, whose methods take them all at once.
    """

    def __init__(self, members: Sequence[Member], replicas: Replicas) -> None:
        self.members, self.replicas, self.rule = members, replicas, members[0].rule
        self.trackers: list[Any] = [member.tracker for member in members]
        self.tracking: Any = type(self.trackers[0])
        self._dtype, self._device = members[0].parameter.dtype, members[0].parameter.device
        self.names, self._is_sharded = [member.layer.name for member in members], is_sharded(members[0].parameter)

    @cached_property
    def bounds(self) -> Tensor:
        values = [member.bound for member in self.members]
        return torch.tensor(values, dtype=at_least_single(self._dtype), device=self._device)

    @cached_property
    def margin(self) -> float:
        """The fraction of the bound to aim at: below 1 in half precision, where a small rescaling would round away."""
        return 1 - torch.finfo(self._dtype).eps if self._dtype.itemsize < 4 else 1

    def weights(self) -> Iterator[list[Tensor]]:
        """Yield one list of the whole weights, to change in place.

        Shards are written back when the loop continues. Writes go through ``.data``, so a pending backward pass does
        not fail its version check. A weight that is merged with an adapter is a copy, and is not written back.
        """
        if self.members[0].layer.is_adapted:
            yield [member.layer.weight for member in self.members]
        elif self._is_sharded:
            with updating(self.members[0].parameter) as whole:
                yield [self.members[0].layer.part(whole)]
        else:
            yield [member.layer.part(member.parameter.data) for member in self.members]

    def follow(self, weights: list[Tensor], previous: Tensor | None = None) -> Tensor:
        """The norms after an update. Estimates come from rank 0, as each rank may round differently.

        Args:
            previous: The norms before the update. Without them, a norm far below its bound may get less effort.
        """
        hint = {"bounds": self.bounds} if previous is None else {"previous": previous}
        norms = self.tracking.follow(self.trackers, weights, **hint)
        if self.tracking.is_iterative:
            self.replicas.broadcast([norms])
        return norms

    def factors(self, norms: Tensor, bounds: Tensor | float, settling: bool) -> Tensor:
        """``1 / max(1, norm / bound)``. Settling ignores a rounding excess, so a repeat changes nothing."""
        ratios = bounds / norms
        if not settling and self.margin == 1:
            return ratios.clamp_max_(1)
        tolerance = 64 * torch.finfo(norms.dtype).eps if settling else 0
        return torch.where(ratios < 1 - tolerance, ratios * self.margin, 1)

    def rescale_(self, weights: list[Tensor], norms: Tensor, settling: bool = False) -> None:
        """Gouk's Eq. 14, ``W <- W / max(1, norm / bound)``."""
        factors = self.factors(norms, self.bounds, settling)
        if weights[0].ndim == 1 and not factors.is_cpu:  # foreach fuses on a GPU only if the lists' shapes match
            foreach_mul_(weights, factors[self._owners].split([len(weight) for weight in weights]))
        else:
            foreach_mul_(weights, factors.unbind())

    @cached_property
    def _owners(self) -> Tensor:
        """For each entry of the concatenated weights, the index of its member."""
        lengths = torch.tensor([member.parameter.numel() for member in self.members], device="cpu")
        return torch.repeat_interleave(lengths).to(self._device)


def grouped(members: Sequence[Member], replicas: Replicas) -> list[Group]:
    """Sort the members into groups, in the order in which to treat them.

    A weight that must be gathered or merged has a group of its own, so that one copy exists at a time. So has a weight
    that is tied to an earlier one, so that it is measured after that one has shrunk.
    """
    groups, earlier = defaultdict(list), Footprints()
    for member in members:
        parameter, tracker, layer = member.parameter, member.tracker, member.layer
        alone = is_sharded(parameter) or layer.is_adapted or earlier.tied_to(layer)
        form = type(layer.operator) if layer.operator.is_diagonal else None, parameter.ndim == 1, tracker.needs_size
        key = member if alone else (member.rule, type(tracker), parameter.device, parameter.dtype, form)
        groups[key].append(member)
        earlier.add(layer)
    return [Group(group, replicas) for group in groups.values()]
