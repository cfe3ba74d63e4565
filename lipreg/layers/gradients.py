"""Changing a parameter's gradient as backward delivers it, before clipping or DDP's reduction see it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, inference_mode, nn
from torch.autograd.graph import get_gradient_edge

from .layer import Layer
from .sharding import is_sharded

Conversion = Callable[[Tensor, Tensor], None]


class GradientHook:
    """Applies the in-place, linear ``convert(gradient, weight)`` to all that is accumulated into ``.grad``.

    ``torch.autograd.grad`` is not affected, as it would be by a tensor hook.
    """

    def __init__(self, layer: Layer, convert: Conversion) -> None:
        self._layer, self._convert = layer, convert
        self._handles: list[Any] = []
        self._parameter: Any = None
        self._accumulator: Any = None
        self._converted = False
        if is_sharded(layer.parameter):  # FSDP2 sends gradients to a whole parameter that it swaps in for the forward
            self._handles += [user.register_forward_pre_hook(self._follow_whole_parameter) for user in layer.users]
        else:
            self._register(layer.parameter)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._accumulator = None

    def _follow_whole_parameter(self, module: nn.Module, args: object) -> None:
        parameter = self._layer.parameter
        if is_sharded(parameter):
            raise NotImplementedError(
                f"{self._layer.name!r} is tensor-parallel, so a constraint cannot change its gradient."
            )
        if parameter is not self._parameter and parameter.requires_grad:
            self._register(parameter)

    @inference_mode(False)
    def _register(self, parameter: Tensor) -> None:
        self._parameter, trainable = parameter, parameter.requires_grad
        parameter.requires_grad_()  # torch refuses a new hook on a frozen parameter, but keeps existing ones
        self._accumulator = get_gradient_edge(parameter).node  # without a reference, it is freed with its hooks
        self._handles += [
            self._accumulator.register_prehook(self._before_accumulation),
            parameter.register_post_accumulate_grad_hook(self._after_accumulation),
        ]
        parameter.requires_grad_(trainable)

    def _before_accumulation(self, gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
        """Convert a gradient that is added to an existing ``.grad``: in a copy, as autograd may reuse the tensor."""
        self._converted = self._parameter.grad is not None
        if not self._converted or gradients[0] is None:
            return None
        return (self._apply(gradients[0].detach().clone()),)

    def _after_accumulation(self, parameter: Tensor) -> None:
        """Convert the first gradient in place, once it has become ``.grad``."""
        if not self._converted and parameter.grad is not None:
            self._apply(parameter.grad.detach())

    def _apply(self, gradient: Tensor) -> Tensor:
        self._convert(self._layer.part(gradient), self._layer.part(self._parameter.detach()))
        return gradient
