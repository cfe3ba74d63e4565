"""The sum of squared weights, with a backward pass that needs no second gradient tensor for a large weight."""

from typing import Any

import torch
from torch import Tensor, nn

from lipreg.functional._tensors import is_large, sum_of_squares
from lipreg.internals.torch import accumulating_pass, has_gradient_hooks


class SumOfSquares(torch.autograd.Function):
    """One graph node for all layers. A large weight's gradient is added to `.grad` in place, unless a gradient hook,
    `autograd.grad` or a second derivative needs it as a tensor of its own.
    """

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return torch.stack([sum_of_squares(weight) for weight in weights]).sum()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        factor, results = 2 * grads[0], []
        for weight in ctx.saved_tensors:
            if in_place := _can_add_in_place(weight):
                _add_on_accumulation(weight, factor.item())
            results.append(None if in_place else weight * factor)
        return tuple(results)


def _can_add_in_place(weight: Tensor) -> bool:
    return (
        not (torch.compiler.is_compiling() or torch.is_grad_enabled())
        and type(weight) is nn.Parameter
        and is_large(weight)
        and weight.requires_grad
        and weight.dtype in (torch.float32, torch.float64)
        and not has_gradient_hooks(weight)
        and accumulating_pass() is not None
    )


def _add_on_accumulation(weight: Tensor, factor: float) -> None:
    """Add `factor * weight` to `weight.grad` once this backward pass has put the rest there, before DDP reads it."""
    this_pass = accumulating_pass()

    def before(grads: tuple[Tensor | None, ...]) -> None:
        if accumulating_pass() != this_pass:  # a nested pass, or a later one after this one has failed
            return
        waiting.remove()
        if grads[0] is None:  # only the penalty uses the weight, so nothing will be accumulated
            _add_to_gradient(weight, factor)
            return

        def after(weight: Tensor) -> None:
            once.remove()
            _add_to_gradient(weight, factor)

        once = weight.register_post_accumulate_grad_hook(after)

    waiting = torch.autograd.graph.get_gradient_edge(weight).node.register_prehook(before)


def _add_to_gradient(weight: Tensor, factor: float) -> None:
    if weight.grad is None:
        weight.grad = weight * factor
    elif weight.grad.is_sparse:
        weight.grad = weight * factor + weight.grad
    else:
        weight.grad.add_(weight, alpha=factor)
