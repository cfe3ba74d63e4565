"""Tensor helpers that the penalties and the measures share."""

import torch
from torch import Tensor

_LARGE = 2**17  # entries


def is_large(tensor: Tensor) -> bool:
    """Whether avoiding a temporary tensor of this size is worth the cost of a Python hook.

    On a CPU such a tensor comes from the operating system page by page, which costs several times the arithmetic on
    it. On a GPU torch keeps freed memory for reuse.
    """
    return tensor.is_cpu and tensor.numel() >= _LARGE and tensor.layout == torch.strided


def precise(tensor: Tensor) -> Tensor:
    """The tensor in float32 or better: sums of squares overflow float16 and stall in bfloat16."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor's two parts along a new last axis, which keeps its l2 norm. A real one stays as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def sum_of_squares(tensor: Tensor) -> Tensor:
    """The sum of the entries' squared magnitudes, with no temporary of the tensor's size."""
    values = precise(as_real(tensor)).flatten()
    return values.dot(values)


def per_sample(outputs: Tensor) -> Tensor:
    """A model's outputs as a matrix with one row per sample, in float32 or better."""
    if not isinstance(outputs, Tensor):
        raise TypeError(
            f"The model returned a {type(outputs).__name__}. Return one tensor from `forward`, "
            "with the batch on its first axis."
        )
    if outputs.ndim == 0 or outputs.numel() == 0:
        raise ValueError(
            f"Expected outputs of shape (batch, ...) with at least one sample, got {tuple(outputs.shape)}."
        )
    return precise(outputs if outputs.ndim == 2 else outputs.reshape(len(outputs), -1))
