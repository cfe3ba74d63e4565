"""Private names of torch that have no public equivalent."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils import _pytree

_TELLS_EXPORTING_APART = torch.__version__ >= "2.14"

AnyBatchNorm = _BatchNorm
AnyConvolution = _ConvNd

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
set_vmap_fallback_warning = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]

# Each of these treats a list of tensors in one call, which on a GPU is one kernel.
foreach_abs_ = torch._foreach_abs_
foreach_add = torch._foreach_add
foreach_copy_ = torch._foreach_copy_
foreach_div = torch._foreach_div
foreach_div_ = torch._foreach_div_
foreach_max = torch._foreach_max
foreach_mul_ = torch._foreach_mul_
foreach_sqrt_ = torch._foreach_sqrt_


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which a module keeps its parameters. It has ``None`` for one that is declared but absent."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The dictionary in which a module keeps its buffers."""
    return module._buffers


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before a module's ``forward``, in their order."""
    return list(module._forward_pre_hooks.values())


def recurrent_parameter_names(module: nn.Module) -> list[str]:
    """The weights and biases of a recurrent layer or cell, even those that a parametrization has replaced."""
    return getattr(module, "_flat_weights_names", ["weight_ih", "weight_hh"])


def explicit_padding(convolution: _ConvNd) -> Sequence[int]:
    """What a convolution passes to ``F.pad`` when its ``padding_mode`` is not zeros."""
    return convolution._reversed_padding_repeated_twice


def saved_by(node: Any, name: str) -> Any:
    """A value that an autograd node saved for backward, by its argument's name."""
    return getattr(node, f"_saved_{name}")


def saves_through_hooks(node: Any) -> bool:
    """Whether an autograd node gets a saved tensor from a hook, as it does under activation checkpointing."""
    for name in _raw_saved_names(node.__class__):  # no `tree_leaves`: this runs for every node of a step's graph
        saved = getattr(node, name)
        if any(each is not None and each.unpack_hook for each in (saved if isinstance(saved, tuple) else (saved,))):
            return True
    return False


@cache
def _raw_saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def schema_of(target: Any) -> Any:
    """The ATen schema of a graph node's target, or ``None``."""
    return getattr(target, "_schema", None)


def accumulating_pass() -> int | None:
    """The number of the running backward pass, if it fills every leaf's ``.grad``, as ``autograd.grad`` does not."""
    return torch._C._current_graph_task_id() if torch.autograd._is_checkpoint_valid() else None


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether a hook reads the tensor's gradient, before or after it is accumulated."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_exporting() -> bool:
    """``torch.compiler.is_exporting``, which in older versions of torch is also true under ``torch.compile``."""
    return torch.compiler.is_exporting() if _TELLS_EXPORTING_APART else torch.compiler._is_exporting_flag
