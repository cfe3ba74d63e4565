"""What a layer really applies, where a hook recomputes its weight or its own ``forward`` changes weight or input."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lipreg.internals.torch import AnyConvolution, forward_pre_hooks, own_buffers, own_parameters
from lipreg.norms import Convolution

from .sharding import is_sharded

_TORCH_MODULES = {nn.Linear.__module__, AnyConvolution.__module__}
_PRODUCTS = {"linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}


def with_own_padding(module: nn.Module, size: Sequence[int]) -> tuple[int, ...]:
    """The spatial size to take for a convolution that is called on inputs whose shape ends with ``size``.

    A subclass with no ``padding`` may add zeros itself, as "same" and causal convolutions do. Its matrix is then part
    of the matrix for an input that is longer by the kernel's reach.
    """
    if isinstance(module, AnyConvolution) and _has_own_forward(module) and not module.transposed:
        axes = Convolution.of(module).axes[::-1]
        pairs = zip(size[::-1], axes, strict=False)
        return tuple(n if axis.before or axis.after else n + axis.reach for n, axis in pairs)[::-1]
    return tuple(size)


def recomputed_weight(module: nn.Module, attribute: str) -> Tensor | None:
    """A weight that is no parameter, as the next forward pass will find it.

    Pruning and the older ``weight_norm`` and ``spectral_norm`` set it in a hook, so it is stale after each update.
    """
    return getattr(_runnable_copy(module) if attribute in vars(module) else module, attribute)


def transformed_weight(module: Any) -> Tensor | None:
    """The weight that ``forward`` applies, if it is not the stored one, as under weight standardization or a mask.

    A copy of the module is run on a small input. If that cannot be done, the stored weight is trusted.
    """
    if not _has_own_forward(module) or next(module.children(), None) is not None:
        return None
    if any(nn.parameter.is_lazy(each) or is_sharded(each) for each in module.parameters()):
        return None
    clone, recorder = _runnable_copy(module), _AppliedWeights()
    weight = clone.weight
    if isinstance(module, nn.Linear):
        shape = [module.in_features]
    else:
        shape = [module.in_channels, *(axis.smallest_size for axis in Convolution.of(module).axes)]
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]), recorder:
        clone.forward(weight.new_zeros(1, *shape))
    applied = next((each for each in recorder.weights if each.shape == weight.shape), None)
    if applied is None or torch.allclose(applied, weight.to(applied), rtol=0, atol=0, equal_nan=True):
        return None
    return applied


def _runnable_copy(module: nn.Module) -> Any:
    """A copy in eval mode, with any computed weight up to date. Running it does not change the module."""
    clone = object.__new__(type(module))
    vars(clone).update(
        {name: copy.copy(value) if isinstance(value, dict | list) else value for name, value in vars(module).items()}
    )
    clone.training = False
    for tensors in (own_parameters(clone), own_buffers(clone)):
        tensors.update({name: tensor.detach().clone() for name, tensor in tensors.items() if tensor is not None})
    if before := {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}:
        for hook in forward_pre_hooks(module):
            with suppress(Exception), torch.no_grad():  # a hook that computes a weight needs no input; others may fail
                hook(clone, ())
        for name in before:
            if vars(clone)[name] is before[name]:  # the hook may have written to the original module
                vars(clone)[name] = vars(module)[name]
    return clone


def _has_own_forward(module: nn.Module) -> bool:
    methods = [getattr(type(module), name, nn.Linear.forward) for name in ("forward", "_conv_forward")]
    return isinstance(module, nn.Linear | AnyConvolution) and any(
        method.__module__ not in _TORCH_MODULES for method in methods
    )


class _AppliedWeights(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.weights: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _PRODUCTS:
            self.weights.append(args[1] if len(args) > 1 else kwargs["weight"])
        return func(*args, **kwargs or {})
