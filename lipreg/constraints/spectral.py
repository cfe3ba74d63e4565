"""Spectral normalization in place.

The module holds ``N = c W / sigma(W)`` whenever anything but the optimizer looks. Backward turns the gradient of ``N``
into that of ``W``; the weight is scaled back to ``W`` for the update, and normalized again after it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lipreg.layers import Layer, Selectors, find_layers
from lipreg.norms import Convolution, Dense, inner_product, refine, without_autocast

from .base import Constraint
from .gradients import GradientHook
from .settings import ITERATIONS, ConvNorm, SpectralSettings
from .slots import Batch, Slot, sampled

_EDITED = 1e-3  # a weight whose u^T N v is this far from c, relatively, was written by someone else


def normalize_spectrum(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    scale: float = 1.0,
    layers: Selectors | None = None,
    conv: ConvNorm = "operator",
    iterations: int = ITERATIONS,
    example_input: Any = None,
) -> "Normalization":
    """Train each layer as ``scale * W / sigma(W)``, with no parametrization.

    The arguments are those of `lipreg.SpectralNormalization`. Call this once the model is on its device.

    Args:
        example_input: Tells the convolutions their input sizes before the first forward pass does.

    Returns:
        A handle, which is also a context manager: see `Constraint`.

    Example:
        >>> model = nn.Linear(8, 4)
        >>> with normalize_spectrum(model, torch.optim.SGD(model.parameters()), scale=2):
        ...     print(f"{torch.linalg.matrix_norm(model.weight, 2):.3f}")
        2.000
    """
    return Normalization(model, SpectralSettings(scale, layers, conv, iterations)).attach([optimizer], example_input)


class Normalization(Constraint):
    """The constraint behind `normalize_spectrum` and `lipreg.SpectralNormalization`."""

    def __init__(self, model: nn.Module, settings: SpectralSettings) -> None:
        self._settings = settings
        self._is_miyatos = settings.iterations == 1 and settings.conv == "reshape"
        super().__init__(model, settings.choose(find_layers(model)))

    @override
    def _goal(self) -> str:
        norm = "l2 norm" if self._settings.conv == "operator" else "flattened weight's l2 norm"
        return f"Spectral normalization keeps the {norm} at {self._settings.scale:.4g}"

    @override
    def _new_slot(self, layer: Layer, bound: float) -> Slot:
        operator = layer.operator
        if isinstance(operator, Convolution) and self._settings.conv == "reshape":
            operator = Dense(output_axis=int(operator.transposed))
        return Slot(layer, operator, bound, iterative=True, needs_size=isinstance(operator, Convolution))

    @override
    def _on_hold(self, slot: Slot) -> None:
        parameter = slot.layer.parameter
        if parameter.dtype.itemsize < 4:
            raise ValueError(
                f"Spectral normalization needs float32 or float64 weights, and {slot.layer.name!r} has "
                f"{parameter.dtype}: scaling them back and forth at each step would make them drift. Use mixed "
                "precision, such as 'bf16-mixed', or a projection with p=2."
            )
        for other in self._held:
            if other.layer.parameter is parameter and other.layer.third == slot.layer.third:
                raise ValueError(
                    f"{other.layer.name!r} and {slot.layer.name!r} apply one weight in different ways, so it has two "
                    "norms. Select one of them with `layers`, or use a projection with p=2."
                )
        self._hooks.append(GradientHook(slot.layer, partial(self._convert_gradient, slot)))

    def _convert_gradient(self, slot: Slot, gradient: Tensor, weight: Tensor) -> None:
        """``G <- (G - <G, N> u v^T / c) * c / sigma``. Until a convolution's size is known, sigma is a constant."""
        if slot.raw or slot.gain is None:
            return
        if estimate := slot.estimate:
            with without_autocast(weight):
                u = estimate.u * inner_product(gradient, weight)
                estimate.operator.add_outer_(gradient, u.to(weight), estimate.v.to(weight), -1 / self._settings.scale)
        gradient.div_(slot.gain)

    @override
    def _before_update(self, slots: list[Slot]) -> None:
        updated = [s for s in slots if s.layer.parameter.grad is not None and s.estimate and not s.raw]
        for batch in self._batched(updated):
            for weights in batch.weights():
                gains = self._gains(batch, weights)
                for slot in batch.slots:
                    slot.raw, slot.settled = True, False
                torch._foreach_mul_(weights, gains.unbind())

    @override
    def _before_forward(self, optimizer: Optimizer) -> None:
        self._after_update(self._slots_of(optimizer))

    @override
    def _after_update(self, slots: list[Slot]) -> None:
        for batch in self._batched([slot for slot in slots if slot.raw]):
            for weights in batch.weights():
                norms = refine(batch.estimates(weights), weights, self._settings.iterations)
                self._watch.record(batch.slots, norms)
                self._normalize(batch, weights, norms)

    def _gains(self, batch: Batch, weights: list[Tensor]) -> Tensor:
        """``sigma / c`` for each weight; 1 for one that is raw, or was edited or loaded and so is the new ``W``."""
        gains = [batch.bounds.new_ones(()) if slot.gain is None or slot.raw else slot.gain for slot in batch.slots]
        now = [sampled(weight) for weight in weights]
        then = [sample if slot.sample is None else slot.sample for slot, sample in zip(batch.slots, now, strict=True)]
        return torch.stack(gains).masked_fill_((torch.stack(now) != torch.stack(then)).any(1), 1)

    def _normalize(self, batch: Batch, weights: list[Tensor], norms: Tensor) -> None:
        gains = (norms / batch.bounds).masked_fill_(norms.logical_not(), 1).unbind()
        torch._foreach_div_(weights, gains)
        samples = torch.stack([sampled(weight) for weight in weights])
        for slot, gain, sample in zip(batch.slots, gains, samples.unbind(), strict=True):
            slot.gain, slot.sample, slot.raw = gain, sample, False

    @override
    def _is_settled(self, slot: Slot) -> bool:
        if self._is_miyatos and slot.estimate and not slot.raw:  # converging would depart from the published method
            value = slot.estimate.value(slot.layer.weight).item()
            return abs(value - slot.bound) < _EDITED * slot.bound
        return super()._is_settled(slot)

    @override
    def _settle_batch(self, batch: Batch, weights: list[Tensor]) -> Tensor:
        earlier = self._gains(batch, weights)
        norms = super()._settle_batch(batch, weights)
        for slot, gain in zip(batch.slots, earlier.unbind(), strict=True):
            slot.gain = gain if slot.gain is None else slot.gain * gain
        return norms

    @override
    def _impose(self, batch: Batch, weights: list[Tensor], norms: Tensor | None) -> Tensor:
        assert norms is not None
        self._normalize(batch, weights, norms)
        return norms

    @override
    def _impose_for_any_size(self, slot: Slot, weight: Tensor) -> None:
        batch = Batch([slot])
        self._normalize(batch, [weight], slot.operator.norm(weight, 2).to(batch.bounds).view(1))
