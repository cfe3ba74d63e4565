"""Gouk's Algorithm 1: project each layer onto its norm bound after every update."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lipreg.checks import abridged
from lipreg.layers import Layer, Selectors, find_layers
from lipreg.norms import Convolution, Dense, Gain, Order, converge, order_name, refine

from . import replicas
from .base import Constraint
from .settings import ITERATIONS, Bound, Method, ProjectionSettings
from .shrink import clip_lines_, clip_singular_values_, cut_leading_direction_, factors
from .slots import Batch, Slot, sampled

_HEAVY = 4  # a first projection that shrinks a layer more than this many times is reported
_MOST_CUTS = 100


def project_after_step(
    model: nn.Module,
    optimizer: Optimizer,
    bound: Bound,
    p: Order,
    *,
    layers: Selectors | None = None,
    method: Method = "rescale",
    relative: bool = False,
    example_input: Any = None,
) -> "Projection":
    """Apply ``W <- W / max(1, ||W||_p / bound)`` now and after each ``optimizer.step()``.

    The arguments are those of `lipreg.LipschitzProjection`. Call this once the model is on its device.

    Args:
        example_input: For ``p=2``, tells the convolutions their input sizes before the first forward pass does.

    Returns:
        A handle, which is also a context manager: see `Constraint`.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> model.weight.data = torch.tensor([[3.0, -1.0]])
        >>> handle = project_after_step(model, torch.optim.SGD(model.parameters()), bound=2, p="inf")
        >>> model.weight.data
        tensor([[ 1.5000, -0.5000]])
        >>> handle.remove()
    """
    return Projection(model, ProjectionSettings(bound, p, layers, method, relative)).attach([optimizer], example_input)


class Projection(Constraint):
    """The constraint behind `project_after_step` and `lipreg.LipschitzProjection`."""

    def __init__(self, model: nn.Module, settings: ProjectionSettings) -> None:
        self._settings = settings
        self._first_excess: dict[str, float] = {}
        super().__init__(model, settings.choose(find_layers(model)))

    @override
    def _goal(self) -> str:
        low, high = min(slot.asked for slot in self._slots), max(slot.asked for slot in self._slots)
        amount = f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"
        unit = " times its start" if self._settings.relative else ""
        return f"Projection keeps the {order_name(self._settings.p)} norm at most {amount}{unit}"

    @override
    def _new_slot(self, layer: Layer, bound: float) -> Slot:
        is_l2 = self._settings.p == 2
        convolution = is_l2 and isinstance(layer.operator, Convolution)
        dense = is_l2 and isinstance(layer.operator, Dense) and self._settings.method == "rescale"
        return Slot(layer, layer.operator, bound, iterative=convolution or dense, needs_size=convolution)

    @override
    def _after_update(self, slots: list[Slot]) -> None:
        self._share_variances(slots)
        for batch in self._batched(slots):
            for weights in batch.weights():
                norms = refine(batch.estimates(weights), weights, ITERATIONS) if batch.iterative else None
                if norms is not None and self._settings.method == "clip":
                    norms = _cut(batch, weights, norms, ITERATIONS)
                self._watch.record(batch.slots, self._project(batch, weights, norms, settling=False))

    def _project(self, batch: Batch, weights: list[Tensor], norms: Tensor | None, settling: bool) -> Tensor:
        p = self._settings.p
        if norms is None and self._settings.method == "clip":
            return torch.stack(
                [
                    clip_singular_values_(weight, slot.bound, settling)
                    if p == 2 and isinstance(slot.operator, Dense)
                    else clip_lines_(slot.operator, weight, p, slot.bound, settling)
                    for slot, weight in zip(batch.slots, weights, strict=True)
                ]
            )
        if norms is None:
            lines = [slot.operator.line_norms(weight, p) for slot, weight in zip(batch.slots, weights, strict=True)]
            norms = torch.stack(torch._foreach_max(lines))
        torch._foreach_mul_(weights, factors(norms, batch.bounds, weights[0].dtype, settling).unbind())
        return norms

    def _share_variances(self, slots: list[Slot]) -> None:
        """Between DDP's broadcasts each rank has a running variance of its own, which would part the replicas."""
        if self._distributed and (variances := [s.operator.variance for s in slots if isinstance(s.operator, Gain)]):
            replicas.take_from_first_rank(variances, via=self._slots[0].layer.parameter.device)

    @override
    def _settle(self, slots: list[Slot]) -> None:
        self._share_variances(slots)
        known = len(self._first_excess)
        super()._settle(slots)
        heavy = [(excess, name) for name, excess in list(self._first_excess.items())[known:] if excess > _HEAVY]
        if heavy:
            layers = abridged((f"{name} {excess:.3g}x" for excess, name in sorted(heavy, reverse=True)), 6)
            warnings.warn(
                f"The first projection shrank these layers heavily: {layers}. That erases what a trained model has "
                "learned: to fine-tune, use `relative=True`.",
                stacklevel=2,
            )

    @override
    def _settle_batch(self, batch: Batch, weights: list[Tensor]) -> Tensor:
        for slot, weight in zip(batch.slots, weights, strict=True):
            if slot.gain is not None and slot.sample is not None and (slot.sample == sampled(weight)).all():
                weight.mul_(slot.gain)  # the size is known now: give back what the bound for any size took
            slot.gain = slot.sample = None
        return super()._settle_batch(batch, weights)

    @override
    def _impose(self, batch: Batch, weights: list[Tensor], norms: Tensor | None) -> Tensor:
        for index, (slot, weight) in enumerate(zip(batch.slots, weights, strict=True)):
            if slot.reference is None and (self._settings.relative or not slot.asked):
                norm = slot.operator.norm(weight, self._settings.p) if norms is None else norms[index]
                self._take_reference(slot, norm.item())
        batch = Batch(batch.slots)  # with the bounds that the references have just set
        if norms is not None and self._settings.method == "clip":
            remaining = torch.cat(list(map(_cut_until_feasible, batch.slots, weights, norms.split(1))))
            self._project(batch, weights, remaining, settling=True)
        else:
            norms = self._project(batch, weights, norms, settling=True)
        for slot, norm in zip(batch.slots, norms.tolist(), strict=True):
            self._first_excess.setdefault(slot.layer.name, norm / slot.bound)
        return norms

    def _take_reference(self, slot: Slot, norm: float) -> None:
        name = slot.layer.name
        if norm and not slot.asked:
            raise ValueError(f"The bound for {name!r} must be a positive number: 0 would erase the layer.")
        if not norm:
            warnings.warn(f"The layer {name!r} is left free: held to its norm of 0, it could not learn.", stacklevel=2)
        slot.reference = norm

    @override
    def _impose_for_any_size(self, slot: Slot, weight: Tensor) -> None:
        norm = 1.0 if self._settings.relative else slot.operator.norm(weight, 2).item()
        factor = factors(Batch([slot]).bounds.new_tensor(norm), slot.asked or math.inf, weight.dtype, settling=True)
        slot.gain, slot.sample = 1 / factor, sampled(weight.mul_(factor)).clone()


def _cut(batch: Batch, weights: list[Tensor], norms: Tensor, steps: int) -> Tensor:
    """Clip each convolution's largest singular value, and return the norms that remain."""
    estimates = batch.estimates(weights)
    for estimate, weight, excess in zip(estimates, weights, (norms - batch.bounds).unbind(), strict=True):
        cut_leading_direction_(estimate, weight, excess)
    return refine(estimates, weights, steps)


def _cut_until_feasible(slot: Slot, weight: Tensor, norm: Tensor) -> Tensor:
    """Cut until little is left for the rescaling that follows, and return the converged norm."""
    alone, cuts = Batch([slot]), 0
    while norm > 1.005 * slot.bound and cuts < _MOST_CUTS:
        norm, cuts = _cut(alone, [weight], norm, 8), cuts + 1
    return converge(alone.estimates([weight]), [weight]) if cuts else norm
