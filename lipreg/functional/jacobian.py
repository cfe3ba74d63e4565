"""The penalties on how fast the outputs change with the input: the Jacobian penalty and WGAN-GP's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lipreg.checks import number, whole_number
from lipreg.feeding import Call, Model, output_of
from lipreg.functional._plain_forward import forward_with_term
from lipreg.functional._second_order import input_gradients
from lipreg.functional._tensors import as_real, per_sample, sum_of_squares


def jacobian_penalty(
    outputs: Any,
    inputs: Tensor | Sequence[Tensor],
    projections: int = 1,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """An unbiased estimate of `sum_i ||dz_i/dx_i||_F^2 / m`.

    Each sample gets its own random orthogonal directions in output space, and each direction costs
    one backward pass. Where samples interact, as in train-mode BatchNorm, the small terms
    `dz_i/dx_j` count too.

    Args:
        outputs: The model's outputs `z`, of shape `(m, ...)`, or a result that holds them as `logits`.
        inputs: The batch `x` that they were computed from, in any layout. It must require gradients.
            Several tensors count as one input.
        projections: The number of directions. With one per output, or more, the value is exact.
        generator: The source of the directions. By default torch's own.

    Examples:
        >>> x = torch.ones(5, 2, requires_grad=True)
        >>> round(jacobian_penalty(x * torch.tensor([3.0, 4.0]), x, projections=2).item(), 3)
        25.0
    """
    projections = whole_number("projections", projections)
    inputs = list(inputs) if isinstance(inputs, tuple | list) and inputs else [inputs]  # type: ignore[list-item]
    for x in inputs:
        _check_real(x)
    outputs = as_real(output_of(outputs))
    rows = per_sample(outputs)
    gradients = input_gradients(outputs, inputs, _directions(rows, projections, generator))
    first, *others = (sum_of_squares(part) for gradient in gradients for part in gradient)
    return sum(others, first) / (len(rows) * min(projections, rows.shape[1]))


def jacobian_forward(
    model: Model,
    inputs: Tensor | Mapping[str, Any] | Call,
    projections: int = 1,
    *,
    generator: torch.Generator | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> tuple[Any, Tensor]:
    """Run the model once, and return its result and the `jacobian_penalty` of its outputs.

    Fused attention, cuDNN's recurrent layers and compiled graphs have no second derivative, so this
    pass uses their plain forms. Under `no_grad` or `inference_mode` both results are detached.

    Args:
        model: Any module that returns one tensor, or a result with `logits`.
        inputs: A batch, or a dict of the model's arguments. It is not changed. For tokens, the
            Jacobian is taken at their embeddings.
        projections: As for `jacobian_penalty`.
        generator: As for `jacobian_penalty`.
        args: Further positional arguments of the model, such as a mask. They are held fixed.
        kwargs: Its keyword arguments, also held fixed.

    Examples:
        >>> logits, penalty = jacobian_forward(torch.nn.Linear(4, 3), torch.ones(8, 4))
        >>> (logits.mean() + 0.01 * penalty).backward()
    """
    call = inputs if isinstance(inputs, Call) else Call.around(model, inputs, args, kwargs)
    return forward_with_term(model, call, partial(jacobian_penalty, projections=projections, generator=generator))


def gradient_penalty(
    critic: Model,
    real: Tensor,
    fake: Tensor,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    target: float = 1.0,
    one_sided: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """WGAN-GP's term, `sum_i (||dD(x_i)/dx_i|| - target)^2 / m`, at a random `x_i` between `real_i` and `fake_i`.

    Each norm is over all axes of one sample. No gradient reaches `real` or `fake`, and so none the generator.

    Args:
        critic: `D`, a module or a function. Several scores for one sample, as a patch critic gives, are summed.
        real: A batch of `m` samples.
        fake: A batch of the same shape.
        args: Further positional arguments of the critic, such as class labels. They are held fixed.
        kwargs: Its keyword arguments, also held fixed.
        target: The norm that costs nothing.
        one_sided: Whether smaller norms cost nothing either.
        generator: The source of the points. By default torch's own.

    Examples:
        >>> real, fake = torch.randn(2, 8, 4)
        >>> gradient_penalty(lambda x: 3 * x[:, 0], real, fake).item()
        4.0
    """
    target = number("target", target, zero=True)
    for batch in (real, fake):
        _check_real(batch)
    if real.shape != fake.shape or real.ndim == 0:
        raise ValueError(
            f"real and fake must be batches of one shape, got {tuple(real.shape)} and {tuple(fake.shape)}."
        )
    shares = torch.rand(len(real), generator=generator, device=(generator or real).device).to(real)
    points = fake.detach().to(real).lerp(real.detach(), shares.view(-1, *[1] * (real.ndim - 1)))

    def term(outputs: Tensor, inputs: list[Tensor]) -> Tensor:
        if outputs.shape[:1] != real.shape[:1]:
            raise ValueError(f"The critic must score each of {len(real)} samples, got shape {tuple(outputs.shape)}.")
        scores = per_sample(outputs)
        # In train-mode BatchNorm the gradient of a sum over the batch is zero. A random sign for each sample
        # prevents that, and changes no sample's norm.
        (signs,) = _directions(scores[:, :1], 1, generator)
        ((gradient,),) = input_gradients(outputs, inputs, [signs.expand_as(scores)])
        excess = torch.linalg.vector_norm(per_sample(gradient), dim=1) - target
        return (excess.relu() if one_sided else excess).square().mean()

    return forward_with_term(critic, Call.around(critic, points, args, kwargs), term)[1]


def _check_real(inputs: object) -> None:
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
        kind = inputs.dtype if isinstance(inputs, Tensor) else type(inputs).__name__
        raise TypeError(
            f"Inputs of type {kind} have no Jacobian. Pass a floating-point tensor: for tokens, their embeddings."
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
    signs = draws[:, 1:].bitwise_and_(1).to(rows.dtype).mul_(2).sub_(1)
    draws = draws[:, 0].clone()  # frees the rest, which would otherwise live through every backward pass
    yield signs
    if count > 1:
        shifts, positions = draws % width, torch.arange(2 * width, device=rows.device)
        angles = positions[:width].to(rows.dtype) * (2 * math.pi / width)
        wave = angles.cos() + angles.sin()
        for frequency in range(1, min(count, width)):
            every_shift = wave[frequency * positions % width].unfold(0, width, 1)  # a view: row k is shifted by k
            yield every_shift[shifts].mul_(signs)
