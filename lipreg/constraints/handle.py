"""The handle on a constraint: when its rules act, what it reports, and what it stores."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lipreg.checks import abridged
from lipreg.layers import Layer, Replicas, all_layers, is_sharded, run_example
from lipreg.norms import DivergenceWatch

from . import settling, stored
from .groups import Group, grouped
from .member import Member
from .membership import Membership
from .settings import Settings
from .summary import summarize


class Constraint:
    """A constraint on a model's weights, attached to its optimizers.

    A chosen layer is *held*, which means kept to its bound, from the moment that it exists, is trainable and belongs to
    one of the optimizers. Updates use quick estimates where a norm is costly; `settle` makes the bounds accurate.
    """

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._fsdp_modules = [module for module in model.modules() if hasattr(module, "reshard")]
        self._reshard()
        members, self._obstacles = settings.members(model)
        self._network = settings.layer_bounds(model, members)
        self._membership = Membership(
            model, [m for m in members if not self._network or m.layer in self._network.layers]
        )
        self._replicas, self._watch = Replicas(), DivergenceWatch()
        self._groups: dict[tuple[Member, ...], list[Group]] = {}
        self._prepared: list[Member] = []  # scaled back by `before_update`, and not yet normalized again
        for member in members if self._network else ():
            member.asked = None

    def attach(
        self, optimizers: Iterable[Optimizer], example_input: Any = None, state: Mapping[str, Any] | None = None
    ) -> Self:
        """Hook into the optimizers, and impose the constraint at once."""
        members = self._membership.members
        try:
            self._membership.hook_into(optimizers, self._before_update, self._after_update, self._before_forward)
            if not self._membership.trainable() and all(member.parameter.requires_grad for member in members):
                names = abridged(member.layer.name for member in members)
                raise ValueError(f"No optimizer updates any of the layers to constrain: {names}.")
            if state:
                self.load_state_dict(state)
            self._membership.hooks += self._network.watch(self._hold_traced, self._replicas) if self._network else []
            if example_input is not None and (self._network or any(each.tracker.needs_size for each in members)):
                run_example(self._model, example_input)
            self.settle()
        except BaseException:
            self.detach()
            raise
        return self

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Move the hooks to these optimizers, if they have replaced those that the constraint is attached to."""
        if list(optimizers) != list(self._membership.optimizers):
            self._membership.hook_into(optimizers, self._before_update, self._after_update, self._before_forward)
            self.settle()

    def settle(self) -> None:
        """Make every held layer meet its bound within 1%. Call it before you evaluate or save the model.

        It changes nothing when called again. In distributed training, every rank must call it.

        Raises:
            FloatingPointError: If a weight has become NaN or infinite.
        """
        self._reshard()
        self._renew_bounds()
        self._membership.hold(self._membership.trainable())
        self._prepared = []
        self._settle_and_check(self._held)

    @contextmanager
    def settled(self, copy: nn.Module | None = None) -> Iterator[list[Tensor]]:
        """Settle for the length of a ``with`` block, and then restore the weights and the state exactly.

        Args:
            copy: A copy of the model to settle in its place, such as an average of its weights.

        Yields:
            The weights that settling changed. They change back, so clone what you keep of them.
        """
        self._reshard()
        members = self._held if copy is None else self._members_for_copy(copy)
        changes = [self._renew_bounds] * (copy is None) + [lambda: self._settle_and_check(members)]
        with settling.undone_afterwards(members, changes) as changed:
            yield changed

    def settle_copy(self, copy: nn.Module) -> None:
        """Impose the same bounds on a copy of the model, permanently."""
        self._settle(self._members_for_copy(copy))

    def remove(self) -> None:
        """Settle the weights, and take every hook off the model and the optimizers."""
        try:
            self.settle()
        finally:
            self.detach()

    def abort(self) -> None:
        """Like `remove`, after an exception. Other ranks may be gone, so it sends nothing and skips sharded weights."""
        self._replicas.are_several = False
        intact = [m for m in self._held if m.layer.parameter is not None and not is_sharded(m.parameter)]
        try:
            self._settle(intact)
        finally:
            self.detach()

    def detach(self) -> None:
        """Take the hooks off and leave the weights as they are."""
        self._membership.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        return self.abort() if error_type else self.remove()

    @property
    def bounds(self) -> dict[str, float]:
        """The bound on each held layer, by name."""
        return {member.layer.name: member.bound for member in self._membership.held}

    def summary(self) -> str:
        """What is constrained and what is not, and why."""
        inputs = self._network.chosen_inputs() if self._network else []
        return summarize(self._model, self._settings, self._membership, self._obstacles, inputs)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs to go on as if it had not stopped: numbers and tensors only."""
        layers = {member.layer.name: member.state_dict() for member in self._membership.members}
        shapes = self._network.state_dict() if self._network else {}
        return {"version": stored.VERSION, "steps": self._watch.steps, "layers": layers, "shapes": shapes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state_dict`. Load the model's weights too, from the same moment."""
        layers = stored.layers_of(state, normalizes=self._membership.members[0].rule.normalizes)
        if self._network:
            self._network.load_state_dict(state.get("shapes", {}))
        self._watch, self._groups = DivergenceWatch(state["steps"]), {}
        for member in self._membership.members:
            if member.layer.name in layers:
                if layers[member.layer.name].get("sizes") is not None:
                    member.undo_unsized_settling()
                member.load_state_dict(layers[member.layer.name])

    @property
    def _held(self) -> list[Member]:
        """The members to act on: none after `detach`, though `bounds` and `summary` still report them."""
        return list(self._membership.held) if self._membership.optimizers else []

    def _before_forward(self, optimizer: Optimizer) -> None:
        """Normalize the weights again if an optimizer such as LBFGS runs the model in the middle of its update."""
        if self._prepared:
            self._apply_rules(self._prepared)

    def _before_update(self, optimizer: Optimizer) -> None:
        self._reshard()
        members = self._membership.updated_by(optimizer)
        used = [member for member in members if member.parameter.grad is not None]
        if self._network and len(self._network.bounds) < len(self._network.layers):
            self._renew_bounds()
            self._network.check_traced([member.layer for member in used])
        new, unsized = self._membership.hold(members), [member for member in used if member.tracker.needs_size]
        if unsized:  # if a convolution's module was never called, it has no sizes, and gets its norm on large inputs
            seen = self._replicas.pooled(self._membership.sizes.seen())
            self._membership.adopt_sizes(unsized, {m.layer.name: seen.get(m.layer.name, []) for m in unsized})
        if new or unsized:
            self._renew_bounds()
            self._settle(self._held if self._network else list(dict.fromkeys(new + unsized)))
        if sizes := self._membership.sizes.seen(changed_only=True):
            self._membership.adopt_sizes([member for member in self._held if not member.tracker.needs_size], sizes)
        if due := [member for member in used if member.rule.normalizes and member not in self._prepared]:
            self._prepared += due
            for group in self._grouped(due):
                for weights in group.weights():
                    group.rule.before_update(group, weights)

    def _after_update(self, optimizer: Optimizer) -> None:
        self._watch.count_step()
        if self._settings.strict:
            self._renew_bounds()
        held, members = self._membership.held, self._membership.updated_by(optimizer)
        rate = max((each["lr"] for each in optimizer.param_groups if isinstance(each.get("lr"), float)), default=1.0)
        for tracker in (member.tracker for member in members if member.tracker.is_iterative):
            tracker.pace.expect(rate)
        self._apply_rules(
            self._prepared or [m for m in members if m in held and not (m.rule.normalizes or m.tracker.needs_size)]
        )

    def _apply_rules(self, members: Sequence[Member]) -> None:
        self._broadcast_statistics(members)
        for group in self._grouped(members):
            for weights in group.weights():
                self._watch.record(group.names, group.rule.after_update(group, weights))
        self._prepared = []

    def _grouped(self, members: Sequence[Member]) -> list[Group]:
        if (key := tuple(members)) not in self._groups:
            if len(self._groups) >= 16:  # limits the cache for a model that uses other layers at each step
                self._groups.clear()
            self._groups[key] = grouped(key, self._replicas)
        return self._groups[key]

    def _hold_traced(self, layers: Sequence[Layer]) -> None:
        """Hold the layers of a network that has just been traced."""
        self._renew_bounds()
        self._settle(self._membership.hold([m for m in self._membership.trainable() if m.layer in layers]))

    def _renew_bounds(self) -> None:
        if self._network and self._membership.optimizers:
            self._network.update(self._replicas)
            for member in self._membership.members:
                if (bound := self._network.bounds.get(member.layer)) != member.asked:
                    member.asked, self._groups = bound, {}

    def _settle_and_check(self, members: Sequence[Member]) -> None:
        if members and self._membership.sizes.is_recording:
            self._membership.adopt_sizes(members, self._replicas.pooled(self._membership.sizes.seen()))
        self._settle(members)
        self._watch.check()

    @torch.inference_mode(False)
    def _settle(self, members: Sequence[Member]) -> None:
        self._broadcast_statistics(members)
        settling.settle(members, self._replicas, self._watch, warns=self._settings.warns_of_shrinking)

    def _members_for_copy(self, copy: nn.Module) -> list[Member]:
        layers = {layer.name: layer for layer in all_layers(copy)}
        return [member.for_copy(layers[member.layer.name]) for member in self._membership.held]

    def _broadcast_statistics(self, members: Sequence[Member]) -> None:
        """Take rank 0's running variances. Each rank has its own, and would rescale BatchNorm by another factor."""
        if self._replicas.are_several and members:
            statistics = [tensor for member in members for tensor in member.layer.operator.statistics()]
            self._replicas.broadcast(statistics, members[0].parameter.device)

    def _reshard(self) -> None:
        """Restore FSDP2's sharded parameters: a forward pass with no backward leaves gathered copies in their place."""
        for module in self._fsdp_modules:
            module.reshard()  # type: ignore[operator]
