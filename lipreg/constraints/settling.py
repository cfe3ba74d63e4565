"""Settling: making weights meet their bounds accurately, whatever happened to them since the last time."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lipreg.checks import abridged
from lipreg.layers import Replicas, local_part
from lipreg.norms import DivergenceWatch, fingerprint

from .groups import Group, grouped
from .member import Member


def settle(members: Sequence[Member], replicas: Replicas, watch: DivergenceWatch, warns: bool) -> None:
    """Settle the members that have changed since their last settling. ``warns`` reports a heavy first shrinking."""
    found: dict[Member, float] = {}
    first = [member for member in members if warns and member.settled_as is None and member.bound]
    for whole in grouped(members, replicas):
        for weights in whole.weights():
            settled = torch.tensor(list(map(whole.rule.is_settled, whole.members, weights)), device="cpu")
            replicas.broadcast([settled], weights[0].device)
            if due := {m: w for m, w, done in zip(whole.members, weights, settled.tolist(), strict=True) if not done}:
                found |= _settle_group(Group(list(due), replicas), list(due.values()), watch)
    excess = sorted(((found.get(member, 0) / member.bound, member.layer.name) for member in first), reverse=True)
    if heavy := [f"{name} {ratio:.3g}x" for ratio, name in excess if ratio > 4]:
        warnings.warn(
            f"The first projection shrank these layers heavily: {abridged(heavy, 6)}. "
            "That erases what a trained model has learned: to fine-tune, use `relative=True`.",
            stacklevel=2,
        )


@contextmanager
def undone_afterwards(members: Sequence[Member], changes: Sequence[Callable[[], object]]) -> Iterator[list[Tensor]]:
    """Make changes to the members for the length of a block, and yield the weights that they altered.

    Afterwards the members' state is as it was. So is each weight, unless someone else wrote to it within the block.
    """
    states = {member: (member.asked, member.state_dict()) for member in members}
    parameters = {parameter for member in members for parameter in member.layer.factors}
    originals = {local_part(parameter): local_part(parameter).clone() for parameter in parameters}
    marks: dict[Tensor, int] = {}
    try:
        for change in changes:
            change()
        originals = {weight: original for weight, original in originals.items() if not weight.equal(original)}
        marks = {weight: fingerprint(weight) for weight in originals}
        yield list(originals)
    finally:
        for weight, original in originals.items():
            if weight not in marks or fingerprint(weight) == marks[weight]:
                weight.copy_(original)
        for member, (asked, state) in states.items():
            member.asked = asked
            member.load_state_dict(state)


def _settle_group(group: Group, weights: list[Tensor], watch: DivergenceWatch) -> dict[Member, float]:
    for member, weight in zip(group.members, weights, strict=True):
        if member.withheld and (member.settled_as is None or member.settled_as[0] == fingerprint(weight)):
            weight.mul_(member.withheld)
        member.withheld = None
    norms = group.tracking.converge(group.trackers, weights)
    group.replicas.broadcast([norms])
    watch.record(group.names, norms)
    found = dict(zip(group.members, norms.tolist(), strict=True))
    for member, norm in found.items():
        if member.reference is None and (member.is_relative or not member.asked) and not member.tracker.needs_size:
            _take_reference(member, norm)
    if group.trackers[0].needs_size:
        group.rule.settle_unsized(group, weights, norms)
    else:
        group.rule.settle(group, weights, norms)
    for member, weight in zip(group.members, weights, strict=True):
        group.rule.mark_settled(member, weight)
    return found


def _take_reference(member: Member, norm: float) -> None:
    """Record the starting norm. A bound of 0, which `layer_norms` gives a zero layer, is refused for any other."""
    name = member.layer.name
    if norm and not member.asked:
        raise ValueError(f"The bound for {name!r} must be a positive number: 0 would erase the layer.")
    if not norm:
        warnings.warn(f"The layer {name!r} is left free: held to its norm of 0, it could not learn.", stacklevel=2)
    member.reference = norm
