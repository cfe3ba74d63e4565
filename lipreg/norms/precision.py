"""The precision in which norms are computed."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def at_least_single(dtype: torch.dtype) -> torch.dtype:
    """The type for work that is done at every step: float32, or float64 for a float64 weight."""
    return dtype if dtype == torch.float64 else torch.float32


def restored(stored: Tensor, present: Tensor | None, weight: Tensor) -> Tensor:
    """A copy of a stored tensor, for work on this weight.

    It is written into the ``present`` tensor if that has the same shape, since a CUDA graph may have captured it.
    """
    copy = stored.to(at_least_single(weight.dtype)).to(weight.device, copy=True)
    return present.copy_(copy) if present is not None and present.shape == copy.shape else copy


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float64, the type for bounds. Apple's GPUs lack it, so their tensors move to the host."""
    if tensor.is_complex():
        raise TypeError("lipreg measures real weights only, and this one is complex.")
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def rounded_up(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast an upper bound so that it stays one."""
    cast = value.to(dtype)
    return torch.where(cast < value, cast.nextafter(torch.full_like(cast, torch.inf)), cast)


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Turn autocast off for the tensor's device: it is still on in hooks that run inside a training step."""
    device = tensor.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()
