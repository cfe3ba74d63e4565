"""Telling the user which weights a constraint holds and which it leaves free."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import nn

from lipreg.checks import abridged
from lipreg.layers import left_out, tied_outsiders

from .membership import Membership
from .rules import Orthogonal
from .settings import Settings


def summarize(
    model: nn.Module, settings: Settings, membership: Membership, obstacles: Mapping[str, str], inputs: Sequence[str]
) -> str:
    """``obstacles`` says why some chosen layers can never be held, and ``inputs`` what a network's constant is for."""
    held, reasons = [member.layer for member in membership.held], dict(obstacles)
    for member in membership.members:
        idle = "in no optimizer" if member.parameter.requires_grad else "frozen"
        reasons[member.layer.name] = membership.waits_for(member) or idle
    asked = sorted({member.asked for member in membership.members} - {None})
    amount = " to ".join(dict.fromkeys(f"{each:.4g}" for each in asked[:1] + asked[-1:]))
    kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(layer.kind for layer in held).items()) or "none yet"
    reached = f"{amount}{' times its start' * settings.relative} on {len(held)} layer(s): {kinds}"
    pending = "a bound that is worked out at the network's first call"
    lines = [f"{settings.goal} {reached if asked else pending}."]
    if inputs:
        lines.append(
            f"The constant is for changes of {abridged(map(repr, inputs))} alone. `input_name` chooses another input."
        )
    others = [member.layer.name for member in membership.held if not isinstance(member.rule, Orthogonal)]
    if settings.method == "orthogonal" and others:
        lines.append(f"Clipped, as they cannot be orthogonal: {abridged(others, 4)}.")
    if settings.network and any(layer.operator.statistics() for layer in held):
        lines.append("The constant holds in eval mode: in training, BatchNorm divides by each batch's deviation.")
    if tied := tied_outsiders(model, held):
        lines.append(f"Changed through a tie: {tied}.")
    if free := left_out(model, held, reasons):
        lines.append(f"Left free: {free}.")
    if sum(bool(membership.members_of(optimizer)) for optimizer in membership.optimizers) > 1:
        lines.append("The layers belong to several optimizers. To leave a GAN's generator free, pass `layers`.")
    return "\n".join(lines)
