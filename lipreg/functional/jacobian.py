"""The Jacobian penalty, and a forward pass that it can differentiate twice."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lipreg.functional._second_order import fast_second_derivatives
from lipreg.functional._tensors import per_sample, sum_of_squares


def jacobian_penalty(
    outputs: Tensor,
    inputs: Tensor,
    projections: int = 1,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """An unbiased estimate of `sum_i ||dz_i/dx_i||_F^2 / m`.

    Each sample gets its own random orthogonal directions in output space, and each direction costs
    one backward pass. Where samples interact, as in train-mode BatchNorm, the small terms
    `dz_i/dx_j` count too.

    Args:
        outputs: The model's outputs `z`, of shape `(m, ...)`.
        inputs: The batch `x` that they were computed from, in any layout. It must require gradients.
        projections: The number of directions. With one per output, or more, the value is exact.
        generator: The source of the directions. By default torch's own.

    Example:
        >>> x = torch.ones(5, 2, requires_grad=True)
        >>> round(jacobian_penalty(x * torch.tensor([3.0, 4.0]), x, projections=2).item(), 3)
        25.0
    """
    if not isinstance(projections, int) or projections < 1:
        raise ValueError(f"The number of projections must be a positive integer, got {projections!r}.")
    _check_inputs(inputs)
    rows = per_sample(outputs)
    if not (inputs.requires_grad and outputs.requires_grad):
        raise ValueError(
            "The outputs carry no gradient to the inputs. Call `inputs.requires_grad_()` before the "
            "forward pass and run it with gradients on, or use `jacobian_forward`, which does both."
        )
    learning, terms = torch.is_grad_enabled(), []
    with fast_second_derivatives(outputs, inputs) if learning else nullcontext():
        for direction in _directions(rows, projections, generator):
            direction = direction.view(outputs.shape).to(outputs.dtype)
            (gradient,) = torch.autograd.grad(outputs, inputs, direction, retain_graph=True, create_graph=learning)
            terms.append(sum_of_squares(gradient) / len(rows))
    return terms[0] if len(terms) == 1 else torch.stack(terms).mean()


def jacobian_forward(
    model: nn.Module,
    inputs: Tensor,
    projections: int = 1,
    *,
    generator: torch.Generator | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """Run the model once, and return its outputs and their `jacobian_penalty`.

    Fused attention, cuDNN's recurrent layers and compiled graphs have no second derivative, so this
    pass uses their plain forms. Under `no_grad` or `inference_mode` both results are detached.

    Args:
        model: Any module that returns one tensor.
        inputs: A floating-point batch, the model's first argument. It is not changed.
        projections: As for `jacobian_penalty`.
        generator: As for `jacobian_penalty`.
        args: Further positional arguments of the model, such as a mask.
        kwargs: Its keyword arguments.

    Example:
        >>> logits, penalty = jacobian_forward(nn.Linear(4, 3), torch.ones(8, 4))
        >>> (logits.mean() + 0.01 * penalty).backward()
    """
    _check_inputs(inputs)
    learning = torch.is_grad_enabled()
    modules = list(model.modules())
    with torch.inference_mode(False), torch.enable_grad(), _plain_kernels(modules):
        if not inputs.requires_grad:
            inputs = (inputs.clone() if inputs.is_inference() else inputs.detach()).requires_grad_()
        # The model gets a copy, because it may work in place.
        outputs = model(inputs.clone(), *args, **(kwargs or {}))
        with torch.set_grad_enabled(learning):
            penalty = jacobian_penalty(outputs, inputs, projections, generator=generator)
    if not learning:
        return outputs.detach(), penalty
    for module in modules:
        # FSDP2 took that for the step's backward pass, and freed weights that the real one reads.
        if hasattr(type(module), "unshard"):
            module.unshard()  # type: ignore[operator]
    return outputs, penalty


def _check_inputs(inputs: Tensor) -> None:
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
        kind = inputs.dtype if isinstance(inputs, Tensor) else type(inputs).__name__
        raise TypeError(
            f"Inputs of type {kind} have no Jacobian. Pass one floating-point tensor: for tokens, their embeddings."
        )


def _directions(rows: Tensor, count: int, generator: torch.Generator | None) -> Iterator[Tensor]:
    """Directions `v` for each sample, orthogonal to each other and with `E[v v^T] = I`.

    They are the first rows of the Hartley matrix, shifted and given signs at random. The first is
    thus a vector of random signs, which has the least variance of all such estimates.
    """
    samples, width = rows.shape
    # One draw, row by row, so that a sample's directions do not depend on how the batches are cut.
    device = generator.device if generator else rows.device
    draws = torch.randint(2 * width, (samples, width + 1), generator=generator, device=device).to(rows.device)
    signs = draws[:, 1:].bitwise_and(1).to(rows.dtype).mul_(2).sub_(1)
    yield signs
    if count > 1:
        positions = torch.arange(width, device=rows.device) + draws[:, :1]
        for frequency in range(1, min(count, width)):
            angles = (frequency * positions % width).to(rows.dtype) * (2 * math.pi / width)
            yield signs * (angles.cos() + angles.sin())


@contextmanager
def _plain_kernels(modules: list[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in modules):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield
