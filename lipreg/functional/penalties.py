"""The penalties that need only the weights or the logits: L2, DARC1 and LCNN."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lipreg.functional._squares import SumOfSquares
from lipreg.functional._tensors import per_sample, precise, sum_of_squares
from lipreg.internals.torch import own_parameters
from lipreg.layers import is_sharded


def penalized_weights(model: nn.Module) -> list[Tensor]:
    """The parameters that the L2 penalty counts: matrices and kernels, tied ones once.

    Biases and the gains of normalization layers are left out.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        >>> [tuple(weight.shape) for weight in penalized_weights(model)]
        [(4, 3)]
    """
    weights = {
        id(parameter): parameter
        for module in model.modules()
        for name, parameter in own_parameters(module).items()
        if parameter is not None
        and not nn.parameter.is_lazy(parameter)
        and parameter.ndim > 1
        and "bias" not in name
        and not isinstance(module, nn.LayerNorm | nn.RMSNorm)
    }
    return list(weights.values())


def l2_penalty(weights: nn.Module | Tensor | Iterable[Tensor]) -> Tensor:
    """The sum of squared weights, `sum_l ||W_l||_F^2`. A complex weight counts by its magnitude.

    Args:
        weights: Tensors, or a model, which stands for its `penalized_weights`. A sharded weight
            (DTensor) counts in full, so every rank must make the call.

    Examples:
        >>> l2_penalty([torch.ones(2, 3), torch.full((1, 1), 2.0)])
        tensor(10.)
    """
    if isinstance(weights, nn.Module):
        weights = penalized_weights(weights)
    elif isinstance(weights, Tensor):
        weights = [weights]
    whole, terms = [], []
    for weight in weights:
        if is_sharded(weight):
            terms.append(precise(weight.abs()).square().sum().full_tensor())  # type: ignore[attr-defined]
        else:
            whole.append(weight)
    if whole:
        terms.append(SumOfSquares.apply(*whole))
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())


def darc1_penalty(logits: Tensor) -> Tensor:
    """Kawaguchi et al.'s DARC1 term, `max_k sum_i |z_ik| / m`.

    Args:
        logits: The outputs `z` for `m` samples, of shape `(m, ...)`.

    Examples:
        >>> darc1_penalty(torch.tensor([[1.0, -4.0], [3.0, 2.0]]))
        tensor(3.)
    """
    return per_sample(logits).abs().mean(0).max(0).values


def lcnn_penalty(logits: Tensor) -> Tensor:
    """Jayadeva et al.'s LCNN term, `sum_ik z_ik^2 / m`.

    Args:
        logits: The outputs `z` for `m` samples, of shape `(m, ...)`.

    Examples:
        >>> lcnn_penalty(torch.tensor([[1.0, -4.0], [3.0, 2.0]]))
        tensor(15.)
    """
    return sum_of_squares(per_sample(logits)) / len(logits)
