"""Running a user's model without changing it, its arguments or torch's global settings."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lipreg.feeding import Call
from lipreg.internals.transformers import without_mixed_precision
from lipreg.layers import evaluating


@contextmanager
def inspecting(model: nn.Module) -> Iterator[None]:
    """Run `model` in eval mode, whatever the caller's autograd mode, then restore modes and the random state."""
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    with (
        evaluating(model),
        plain_arithmetic(device),
        without_mixed_precision(model),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Leave the caller's inference mode and autocast. Gradients are off, but can be turned on."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def differentiating() -> Iterator[None]:
    """Turn gradients on, and cuDNN off: its recurrent layers have no backward in eval mode."""
    # `cudnn.flags` would also read the old TF32 flag, which raises once `fp32_precision` has been set.
    before = _switch(torch.backends.cudnn, False)
    try:
        with torch.enable_grad():
            yield
    finally:
        _switch(torch.backends.cudnn, *before)


@contextmanager
def exporting(model: nn.Module) -> Iterator[None]:
    """Let `torch.export` work under any precision settings, and keep it from changing the process."""
    # Export registers dummy GPUs. If autograd's engine first starts after that, it opens a thread for each of them,
    # and from then on fails in forked processes, such as a loader's workers. This backward starts the engine now.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).neg().backward()
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # advice on deploying the export
        if any(weight.is_inference() for weight in model.parameters()):
            stack.enter_context(torch.inference_mode())
        # Export turns these backends off through `set_flags`. That raises once `fp32_precision` has been set, and
        # otherwise pins TF32 in a way that no later `fp32_precision = "ieee"` undoes. The stand-in sets `enabled` only.
        for backend in (torch.backends.cudnn, torch.backends.mkldnn):
            stack.enter_context(mock.patch.object(backend, "set_flags", partial(_switch, backend)))
        yield


class DataAsCopy(TorchFunctionMode):
    """Reads `weight.data = value` as a copy. Export misses that assignment, and would take the weight from before."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            with torch.no_grad():
                args[0].copy_(args[1])
            return None
        return func(*args, **kwargs or {})


def _switch(backend: Any, enabled: bool) -> tuple[bool]:
    """Turn a backend on or off. Return the old setting as a tuple, as `set_flags` does."""
    before, backend.enabled = backend.enabled, enabled
    return (before,)


def prepared(model: nn.Module, call: Call) -> Call:
    """A checked copy of the call, on the device and in the precision of `model`."""
    x = call.input
    if not isinstance(x, Tensor):
        raise TypeError(
            f"The model's input must be one tensor, without the targets, got {type(x).__name__}. "
            "Further inputs go in `args` or `kwargs`."
        )
    if x.is_complex():
        raise TypeError("Complex inputs are not supported. Pass the real and imaginary parts as real features.")
    if not x.is_floating_point():
        raise TypeError(
            f"Distances need a floating-point input, got {x.dtype}. For tokens, pass their embeddings: as "
            "`inputs_embeds` to a Hugging Face model, or else to the part of the model that follows the embedding."
        )
    if not x.numel() or not x.isfinite().all():
        raise ValueError("The model's input is empty, or holds NaN or infinity.")
    like = next((weight for weight in model.parameters() if weight.is_floating_point()), x)
    return call.map(lambda tensor: copy_to(tensor, like.device, like.dtype))


def copy_to(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A detached copy on `device`, in `dtype` if the tensor is floating-point.

    Apple's GPUs lack float64, even within a call that both moves and casts. So the tensor is moved in the narrower of
    the two types.
    """
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    narrower = min(dtype, tensor.dtype, key=lambda each: each.itemsize)
    return tensor.detach().to(narrower).to(device).to(dtype, copy=True)
