"""The life of a constraint: which layers it holds at each moment, and when it acts on them."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lipreg.checks import abridged
from lipreg.layers import InputSizes, Layer, find_layers, largest, run_example
from lipreg.norms import converge

from . import replicas
from .claims import claim, release
from .divergence import DivergenceWatch
from .slots import Batch, Slot, batches
from .steps import around_updates
from .summary import obstacle, summarize

STATE_VERSION = 1
_UNCHANGED = 1e-4  # a weight whose u^T W v is this close to what we left has not been edited


class Constraint(ABC):
    """A constraint on a model's weights, attached to its optimizers.

    A chosen layer is *held* from the moment that it exists, is trainable and belongs to one of the optimizers. Updates
    use quick estimates where a norm is costly; `settle` makes the constraint hold accurately.
    """

    def __init__(self, model: nn.Module, bounds: Mapping[Layer, float]) -> None:
        self._model = model
        self._known_modules = WeakSet(model.modules())
        self._fsdp_modules = [module for module in model.modules() if hasattr(module, "reshard")]
        self._reshard()
        self._free = {layer.name: reason for layer in bounds if (reason := obstacle(layer))}
        self._slots = [self._new_slot(layer, bound) for layer, bound in bounds.items() if layer.name not in self._free]
        if not self._slots:
            reasons = abridged(f"{name!r}: {reason}" for name, reason in self._free.items())
            raise ValueError(f"There is no weight to constrain in {type(model).__name__}. {reasons}".strip())
        if self._free:
            reasons = abridged((f"{name} ({reason})" for name, reason in self._free.items()), 4)
            warnings.warn(f"These layers cannot be constrained: {reasons}.", stacklevel=3)
        self._held: dict[Slot, None] = {}
        self._optimizers: dict[Optimizer, list[RemovableHandle]] = {}
        self._owned: dict[Optimizer, tuple[list[int], list[Slot]]] = {}
        self._batches: dict[tuple[Slot, ...], list[Batch]] = {}
        self._hooks: list[Any] = []
        self._sizes = InputSizes([])
        self._watch = DivergenceWatch()
        self._distributed = replicas.is_distributed()

    def attach(
        self, optimizers: Iterable[Optimizer], example_input: Any = None, state: Mapping[str, Any] | None = None
    ) -> Self:
        """Hook into the optimizers, and impose the constraint at once."""
        try:
            self._hook_into(optimizers)
            self._sizes = InputSizes(slot.layer for slot in self._slots if slot.needs_size)
            if state:
                self.load_state_dict(state)
            if example_input is not None and any(slot.needs_size for slot in self._slots):
                run_example(self._model, example_input)
            if not any(map(self._slots_of, self._optimizers)) and all(
                s.layer.parameter.requires_grad for s in self._slots
            ):
                names = abridged(slot.layer.name for slot in self._slots)
                raise ValueError(f"No optimizer updates any of the layers to constrain: {names}.")
            self.settle()
        except BaseException:
            self.detach()
            raise
        return self

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Move over to these optimizers, if they have replaced those that the constraint is attached to."""
        if list(optimizers) != list(self._optimizers):
            self._hook_into(optimizers)
            self.settle()

    def settle(self) -> None:
        """Make every held layer meet its bound within 1%. Call it before you evaluate or save the model.

        It changes nothing when called again. In distributed training, every rank must call it.

        Raises:
            FloatingPointError: If a weight has become NaN or infinite.
        """
        self._reshard()
        self._hold(slot for optimizer in self._optimizers for slot in self._trainable(optimizer))
        self._adopt_sizes()
        self._settle(list(self._held))
        self._watch.check()

    def settle_copy(self, copy: nn.Module) -> None:
        """Impose the same bounds on a copy of the model, such as an average of its weights."""
        layers = {layer.name: layer for layer in find_layers(copy)}
        twins = []
        for slot in self._held:
            layer = layers[slot.layer.name]
            operator = slot.operator if slot.iterative else layer.operator
            twins.append(replace(slot, layer=layer, operator=operator, estimate=None, gain=None, sample=None))
        self._settle(twins)

    def remove(self) -> None:
        """Settle the weights, and take every hook off the model and the optimizers."""
        try:
            self.settle()
        finally:
            self.detach()

    def abort(self) -> None:
        """Like `remove`, after an exception: it trusts no half-written state and waits for no other rank."""
        self._distributed = False
        for slot in self._held:
            slot.settled = False
        intact = [slot for slot in self._held if not slot.layer.is_computed]
        try:
            self._settle([slot for batch in batches(intact) if not batch.sharded for slot in batch.slots])
        finally:
            self.detach()

    def detach(self) -> None:
        """Take the hooks off and leave the weights as they are."""
        self._sizes.remove()
        self._hook_into([])
        for hook in self._hooks:
            hook.remove()
        release(self)
        self._hooks, self._held = [], {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        return self.abort() if error_type else self.remove()

    @property
    def bounds(self) -> dict[str, float]:
        """The bound on each held layer, by name."""
        return {slot.layer.name: slot.bound for slot in self._held}

    def summary(self) -> str:
        """What is constrained and what is not, and why."""
        free = dict(self._free)
        for slot in self._slots:
            if nn.parameter.is_lazy(slot.layer.parameter):
                free[slot.layer.name] = "lazy, until its first update"
            else:
                free[slot.layer.name] = "in no optimizer" if slot.layer.parameter.requires_grad else "frozen"
        text = summarize(self._model, self._goal(), [slot.layer for slot in self._held], free)
        if sum(bool(self._slots_of(optimizer)) for optimizer in self._optimizers) > 1:
            text += "\nThe layers belong to several optimizers. To leave a GAN's generator free, pass `layers`."
        return text

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs to go on as if it had not stopped: numbers and tensors only."""
        layers = {slot.layer.name: slot.state_dict() for slot in self._slots}
        return {"version": STATE_VERSION, "steps": self._watch.steps, "layers": layers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state_dict`. Load the model's weights too, from the same moment."""
        if state["version"] > STATE_VERSION:
            raise ValueError(f"This state has format {state['version']}: it needs a newer release of lipreg.")
        self._watch = DivergenceWatch(state["steps"])
        self._batches.clear()
        for slot in self._slots:
            if slot.layer.name in state["layers"]:
                slot.load_state_dict(state["layers"][slot.layer.name])

    # What a method supplies.

    @abstractmethod
    def _goal(self) -> str: ...

    @abstractmethod
    def _new_slot(self, layer: Layer, bound: float) -> Slot: ...

    @abstractmethod
    def _impose(self, batch: Batch, weights: list[Tensor], norms: Tensor | None) -> Tensor:
        """Settle a batch, whose converged ``norms`` are given if it is iterative. Return the norms as they were."""

    @abstractmethod
    def _impose_for_any_size(self, slot: Slot, weight: Tensor) -> None:
        """Make a convolution feasible before its input size is known."""

    @abstractmethod
    def _after_update(self, slots: list[Slot]) -> None: ...

    def _on_hold(self, slot: Slot) -> None: ...  # noqa: B027

    def _before_forward(self, optimizer: Optimizer) -> None: ...  # noqa: B027

    def _before_update(self, slots: list[Slot]) -> None: ...  # noqa: B027

    # The step.

    def _hook_into(self, optimizers: Iterable[Optimizer]) -> None:
        for hooks in self._optimizers.values():
            for hook in hooks:
                hook.remove()
        self._optimizers, self._owned = {}, {}
        for each in dict.fromkeys(optimizers):
            self._optimizers[each] = around_updates(each, self._on_gradients, self._on_step_end, self._before_forward)

    def _on_gradients(self, optimizer: Optimizer) -> None:
        self._reshard()
        slots = self._updated(optimizer)
        new = self._hold(slots)
        if unsized := [slot for slot in slots if slot.needs_size and slot.layer.parameter.grad is not None]:
            self._adopt_sizes(unsized)
            for slot in unsized:  # still so if its weight is used without calling its module
                if slot.needs_size:
                    slot.resize(())
        if new or unsized:
            self._settle(list(dict.fromkeys(new + unsized)))
        self._before_update(slots)

    def _on_step_end(self, optimizer: Optimizer) -> None:
        self._watch.count_step()
        self._after_update([slot for slot in self._updated(optimizer) if not slot.needs_size and slot in self._held])

    def _batched(self, slots: Sequence[Slot]) -> list[Batch]:
        key = tuple(slots)
        if key not in self._batches:
            if len(self._batches) >= 16:  # a model that uses other layers at each step has no end of keys
                self._batches.clear()
            self._batches[key] = batches(key)
        return self._batches[key]

    # Which layers are held.

    def _reshard(self) -> None:
        """After a forward pass with no backward, FSDP2 leaves a gathered copy in place of the real parameter."""
        for module in self._fsdp_modules:
            module.reshard()  # type: ignore[operator]

    def _slots_of(self, optimizer: Optimizer) -> list[Slot]:
        layout = [len(group["params"]) for group in optimizer.param_groups]  # fine-tuning adds groups as it goes
        if optimizer not in self._owned or self._owned[optimizer][0] != layout:
            ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            self._owned[optimizer] = layout, [slot for slot in self._slots if id(slot.layer.parameter) in ids]
            self._report_late_layers()
        return self._owned[optimizer][1]

    def _report_late_layers(self) -> None:
        late = [layer for layer in find_layers(self._model) if layer.module not in self._known_modules]
        if late:
            self._known_modules.update(layer.module for layer in late)
            warnings.warn(
                f"These layers were added during training, and are left free: {abridged(each.name for each in late)}. "
                "Build them before it starts, frozen or in no optimizer until they are needed.",
                stacklevel=2,
            )

    def _trainable(self, optimizer: Optimizer) -> list[Slot]:
        return [slot for slot in self._slots_of(optimizer) if slot.parameter.requires_grad]

    def _updated(self, optimizer: Optimizer) -> list[Slot]:
        """An optimizer moves whatever has a gradient, even if it was frozen since, as StyleGAN's loop does."""
        return [s for s in self._slots_of(optimizer) if (w := s.parameter).requires_grad or w.grad is not None]

    def _hold(self, slots: Iterable[Slot]) -> list[Slot]:
        new = []
        for slot in slots:
            if slot not in self._held and not nn.parameter.is_lazy(slot.layer.parameter):
                claim(slot.layer, self)
                self._on_hold(slot)
                self._held[slot] = None
                new.append(slot)
        return new

    def _adopt_sizes(self, slots: Iterable[Slot] | None = None) -> None:
        """Sizes are only recorded during a forward pass: a weight must not change while a graph uses it."""
        if not any(slot.needs_size or slot.size for slot in self._slots):
            return
        seen = replicas.largest_on_any_rank(self._sizes.seen()) if self._distributed else self._sizes.seen()
        for slot in slots or self._held:
            if slot.layer.name in seen:
                slot.resize(largest(slot.size, seen[slot.layer.name]))

    # Settling.

    def _settle(self, slots: list[Slot]) -> None:
        for slot in slots:
            if slot.needs_size and slot.gain is None:
                for (weight,) in Batch([slot]).weights():
                    self._impose_for_any_size(slot, weight)
        for batch in batches([slot for slot in slots if not slot.needs_size and not self._is_settled(slot)]):
            for weights in batch.weights():
                self._watch.record(batch.slots, self._settle_batch(batch, weights))
        self._batches.clear()

    def _settle_batch(self, batch: Batch, weights: list[Tensor]) -> Tensor:
        if not batch.iterative:
            return self._impose(batch, weights, None)
        estimates = batch.estimates(weights)
        norms = self._impose(batch, weights, converge(estimates, weights))
        values = torch.stack([estimate.value(weight) for estimate, weight in zip(estimates, weights, strict=True)])
        for slot, value in zip(batch.slots, values.tolist(), strict=True):
            slot.norm, slot.settled = value, True
        return norms

    def _is_settled(self, slot: Slot) -> bool:
        if not slot.settled or slot.estimate is None or slot.norm is None:
            return False
        return abs(slot.estimate.value(slot.layer.weight).item() - slot.norm) <= _UNCHANGED * slot.norm
