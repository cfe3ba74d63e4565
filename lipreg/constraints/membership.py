"""Which of the chosen layers a constraint holds at each moment, and the hooks by which it learns of their updates."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer

from lipreg.checks import abridged
from lipreg.internals.optimizers import Action, around_updates
from lipreg.layers import GradientHook, InputSizes, claim, find_layers, release
from lipreg.norms import Size

from .member import Member


class Membership:
    """A chosen layer is *held* from the moment that it exists, is trainable and belongs to one of the optimizers."""

    def __init__(self, model: nn.Module, members: list[Member]) -> None:
        self.members = members
        self.held: dict[Member, None] = {}
        self.optimizers: dict[Optimizer, list[Any]] = {}  # each with its hooks
        self._model, self._known_modules = model, WeakSet(model.modules())
        self._owned: dict[Optimizer, tuple[list[int], list[Member]]] = {}
        self.sizes = InputSizes(member.layer for member in members if member.tracker.needs_size)
        self.hooks: list[Any] = [self.sizes]

    def hook_into(self, optimizers: Iterable[Optimizer], *actions: Action) -> None:
        """Unhook the former optimizers, and run the actions around each update of these: see `around_updates`."""
        for hook in (hook for hooks in self.optimizers.values() for hook in hooks):
            hook.remove()
        self.optimizers, self._owned = {}, {}
        for each in dict.fromkeys(optimizers):
            self.optimizers[each] = around_updates(each, *actions)

    def detach(self) -> None:
        """Take every hook off, and release the weights for other constraints."""
        self.hook_into([])
        while self.hooks:
            self.hooks.pop().remove()
        release(self)

    __del__ = detach  # a constraint that is dropped with its optimizer must not go on converting gradients

    def members_of(self, optimizer: Optimizer) -> list[Member]:
        layout = [len(group["params"]) for group in optimizer.param_groups]  # fine-tuning adds groups as it goes
        if optimizer not in self._owned or self._owned[optimizer][0] != layout:
            ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            self._owned[optimizer] = layout, [member for member in self.members if id(member.layer.parameter) in ids]
            self._report_late_layers()
        return self._owned[optimizer][1]

    def updated_by(self, optimizer: Optimizer) -> list[Member]:
        """The members that a step may move, including any that were frozen after backward, as in StyleGAN's loop."""
        return [
            each for each in self.members_of(optimizer) if (w := each.parameter).requires_grad or w.grad is not None
        ]

    def trainable(self) -> list[Member]:
        return [
            each for optimizer in self.optimizers for each in self.members_of(optimizer) if each.parameter.requires_grad
        ]

    def hold(self, members: Sequence[Member]) -> list[Member]:
        """Start to hold those of the members that are ready, and return the new ones."""
        new = [member for member in members if member not in self.held and not self.waits_for(member)]
        if new:
            claim([member.layer for member in new], self)
        for member in dict.fromkeys(new):
            self.held[member] = None
            if convert := member.rule.convert_gradient:
                self.hooks.append(GradientHook(member.layer, partial(convert, member)))
        return new

    def adopt_sizes(self, members: Sequence[Member], seen: Mapping[str, Sequence[Size]]) -> None:
        """Tell the trackers their input sizes. The forward hooks only record them: no weight may change there."""
        for member in members:
            if member.layer.name in seen and member.tracker.add_sizes(seen[member.layer.name]) and member.settled_as:
                member.settled_as = member.settled_as[0], None

    def waits_for(self, member: Member) -> str | None:
        """What a member lacks before it can be held."""
        if nn.parameter.is_lazy(member.parameter):
            return "lazy, until its first update"
        return "until the first forward pass shows the graph" if member.asked is None else None

    def _report_late_layers(self) -> None:
        if late := [layer for layer in find_layers(self._model) if layer.module not in self._known_modules]:
            self._known_modules.update(layer.module for layer in late)
            warnings.warn(
                f"These layers were added during training, and are left free: {abridged(each.name for each in late)}. "
                "Build them before it starts, frozen or in no optimizer until they are needed.",
                stacklevel=2,
            )
