"""Second derivatives for the layers where autograd's own are slow or missing.

While the gradient with respect to the inputs is taken, a hook on each such layer's graph node keeps
the value that autograd computed and gives it a cheaper derivative. The model and its forward graph
stay as they are, and every other operation keeps autograd's formula.

Below, `g` is the gradient that reached a layer's output, `value` is the one that it passed to its
input `x`, and `t` is the penalty's gradient with respect to `value`.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lipreg.feeding import NoJacobianError
from lipreg.functional._graph import nodes_between
from lipreg.functional._tensors import is_large
from lipreg.internals.torch import saved_by, saves_through_hooks

aten = torch.ops.aten


def input_gradients(
    outputs: Tensor, inputs: Sequence[Tensor], directions: Iterable[Tensor]
) -> Iterator[Sequence[Tensor]]:
    """The gradient of the outputs along each direction. While gradients are on, it can be differentiated in turn."""
    if not (outputs.requires_grad and all(x.requires_grad for x in inputs)):
        raise ValueError(
            "The outputs carry no gradient to the inputs. Call `inputs.requires_grad_()` before the "
            "forward pass and run it with gradients on, or use `jacobian_forward`, which does both. "
            "The model itself must not detach its outputs, or end in a step such as `argmax`."
        )
    learning = torch.is_grad_enabled()
    gradient = partial(torch.autograd.grad, retain_graph=True, create_graph=learning, allow_unused=True)
    with ExitStack() as hooks:
        for node in nodes_between([outputs], inputs) if learning else ():
            name = type(node).__name__
            if rule := _RULES.get(name):
                hooks.enter_context(node.register_hook(partial(rule.hook, node)))
            elif name.startswith(_ONCE_DIFFERENTIABLE):
                hooks.enter_context(node.register_hook(partial(_explain_missing_derivative, name)))
        for direction in directions:
            gradients = gradient(outputs, inputs, direction.reshape(outputs.shape).to(outputs.dtype))
            if not (used := [each for each in gradients if each is not None]):
                raise NoJacobianError(
                    "No gradient reaches the inputs: the model ignores them, detaches them or runs a part under "
                    "`no_grad`. To freeze a part and still pass gradients through it, use `requires_grad_(False)`."
                )
            yield used


def _explain_missing_derivative(name: str, results: tuple[Tensor | None, ...], grads: Any) -> None:
    """Raise only when a backward pass reaches this node's results: the penalty's value needs no second derivative."""

    def refuse(grad: Tensor) -> None:
        raise RuntimeError(
            f"The penalty needs a second derivative, and {name} has none. Let `jacobian_forward(model, x)` run the "
            "model: it turns off fused attention, cuDNN's recurrent layers and compiled graphs. For attention alone, "
            "run the forward pass within `torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`."
        )

    for value in results:
        if value is not None and value.requires_grad:
            value.register_hook(refuse)


class _Rule(torch.autograd.Function):
    """Returns `value` unchanged. A subclass's `backward` differentiates it for `g` and for the layer's saved tensors.

    Attributes:
        tensors: The names of the saved tensors that `backward` reads.
        settings: The names of the other saved values that it reads.
        position: The index of `value` among the gradients that the layer's node returns.
    """

    tensors: tuple[str, ...]
    settings: tuple[str, ...] = ()
    position = 0

    @classmethod
    def suits(cls, node: Any, value: Tensor) -> bool:
        return True

    @classmethod
    def hook(cls, node: Any, results: tuple[Tensor | None, ...], grads: tuple[Tensor, ...]) -> tuple[Any, ...]:
        value = results[cls.position]
        if (
            type(value) is not Tensor  # none, or a subclass with rules of its own
            or value.is_complex()
            or saves_through_hooks(node)  # activation checkpointing gives each saved tensor out only once
            or not cls.suits(node, value)
        ):
            return results
        settings = [saved_by(node, name) for name in cls.settings]
        tensors = [saved_by(node, name) for name in cls.tensors]
        value = cls.apply((value.detach(), settings), grads[0], *tensors)
        return *results[: cls.position], value, *results[cls.position + 1 :]

    @staticmethod
    def forward(ctx: Any, constants: tuple[Tensor, list[Any]], *tensors: Tensor) -> Tensor:
        value, ctx.settings = constants
        ctx.save_for_backward(*tensors)
        return value


class _Dense(_Rule):
    """Writes the weight's gradient in the weight's own layout, so that the loss's gradient can be added in place.

    Autograd returns a transposed view, and the sum of the two then needs a third tensor of the weight's size.
    """

    tensors = ("mat2",)

    @classmethod
    def suits(cls, node: Any, value: Tensor) -> bool:
        return is_large(saved_by(node, "mat2"))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (t,), (g, matrix) = grads, ctx.saved_tensors
        _, needs_g, needs_matrix = ctx.needs_input_grad
        out = None if torch.is_grad_enabled() or not needs_matrix else torch.empty_like(matrix)
        return None, t @ matrix if needs_g else None, torch.mm(t.T, g, out=out) if needs_matrix else None


class _DenseWithBias(_Dense):
    position = 1

    @classmethod
    def suits(cls, node: Any, value: Tensor) -> bool:
        return super().suits(node, value) and saved_by(node, "alpha") == 1


class _Convolution(_Rule):
    """Autograd takes the kernel's gradient by a convolution over the batch axis, which no library is tuned for."""

    tensors = ("weight",)
    settings = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (t,), (g, weight) = grads, ctx.saved_tensors
        _, needs_g, needs_weight = ctx.needs_input_grad
        return (
            None,
            torch.convolution(t, weight, None, *ctx.settings) if needs_g else None,
            aten.convolution_backward(g, t, weight, None, *ctx.settings, (False, needs_weight, False))[1],
        )


class _BatchNorm(_Rule):
    """Autograd's formula makes dozens of passes over the activations, and this one a few.

    Per channel, with r = 1 / deviation and n = r (x - mean), the layer's backward pass is the symmetric
    map B(g) = gamma r (g - mean(g) - n mean(g n)). So the derivatives of <t, B(g)> are B(t) for g,
    <t, B(g)> / gamma for gamma, and -r (n mean(t B(g)) + B(g) mean(t n) + B(t) mean(g n)) for x.

    cuDNN's node saves the mean and r under the same names, and autograd's formula reads them alike.
    """

    tensors = ("input", "weight", "result1", "result2")

    @classmethod
    def suits(cls, node: Any, value: Tensor) -> bool:
        return saved_by(node, "training") and saved_by(node, "weight") is not None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (t,), (g, x, gamma, mean, r) = grads, ctx.saved_tensors
        count = x.numel() // len(gamma)

        def backward(grad: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
            """B(grad) for that gain, and mean(grad n)."""
            mapped, dot, _ = aten.native_batch_norm_backward(
                grad, x, gain, None, None, mean, r, True, 0.0, (True, True, False)
            )
            return mapped, dot / count

        def along_channels(values: Tensor) -> Tensor:
            return values.view(-1, *[1] * (x.ndim - 2))

        for_g, t_n = backward(t, gamma)
        unscaled, g_n = backward(g, torch.ones_like(gamma))  # B(g) / gamma, also where gamma is 0
        for_gamma = (t * unscaled).sum([0, *range(2, x.ndim)], dtype=gamma.dtype)
        slope = r * r * gamma * for_gamma / count
        for_x = unscaled.mul_(along_channels(-r * gamma * t_n))
        for_x.addcmul_(for_g, along_channels(r * g_n), value=-1)
        for_x.addcmul_(x - along_channels(mean), along_channels(slope), value=-1)
        return None, for_g, for_x, for_gamma, None, None


class _PiecewiseLinear(_Rule):
    """The derivative for `x` is zero, so none is returned. Autograd would run a backward pass on a tensor of zeros."""

    @classmethod
    def suits(cls, node: Any, value: Tensor) -> bool:
        return is_large(value)

    @staticmethod
    def forward(ctx: Any, constants: tuple[Tensor, list[Any]], *tensors: Tensor) -> Tensor:
        return _Rule.forward(ctx, constants, *tensors[1:])  # no derivative reads `g`, so it is not kept


class _ReLU(_PiecewiseLinear):
    tensors = ("result",)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, aten.threshold_backward(grads[0], ctx.saved_tensors[0], 0), None


class _LeakyReLU(_PiecewiseLinear):
    tensors = ("self",)
    settings = ("negative_slope",)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, aten.leaky_relu_backward(grads[0], ctx.saved_tensors[0], *ctx.settings, False), None


class _MaxPool(_PiecewiseLinear):
    tensors = ("result1",)  # the position of each maximum

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (positions,) = ctx.saved_tensors
        return None, grads[0].flatten(-2).gather(-1, positions.flatten(-2)).view(positions.shape), None


class _Hardsigmoid(_Rule):
    """Autograd has no formula at all, and MobileNetV3 needs one."""

    tensors = ("self",)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, aten.hardsigmoid_backward(grads[0], ctx.saved_tensors[1]), None


_RULES: dict[str, type[_Rule]] = {
    "MmBackward0": _Dense,
    "AddmmBackward0": _DenseWithBias,
    "ConvolutionBackward0": _Convolution,
    "NativeBatchNormBackward0": _BatchNorm,
    "CudnnBatchNormBackward0": _BatchNorm,
    "ReluBackward0": _ReLU,
    "LeakyReluBackward0": _LeakyReLU,
    "MaxPool2DWithIndicesBackward0": _MaxPool,
    "HardsigmoidBackward0": _Hardsigmoid,
}
_ONCE_DIFFERENTIABLE = ("ScaledDotProduct", "CudnnRnn", "MiopenRnn", "CompiledFunction")
