"""Private names of torch that have no public equivalent."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils import _pytree

AnyBatchNorm = _BatchNorm
AnyConvolution = _ConvNd

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# Each of these treats a list of tensors in one call, which on a GPU is one kernel.
foreach_abs = torch._foreach_abs
foreach_add = torch._foreach_add
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_max = torch._foreach_max
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which a module keeps its parameters. It has ``None`` for one that is declared but absent."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The dictionary in which a module keeps its buffers."""
    return module._buffers


def explicit_padding(convolution: _ConvNd) -> list[int]:
    """What a convolution passes to ``F.pad`` when its ``padding_mode`` is not zeros."""
    return convolution._reversed_padding_repeated_twice


def saved_by(node: Any, name: str) -> Any:
    """A value that an autograd node saved for backward, by its argument's name."""
    return getattr(node, f"_saved_{name}")
