"""Keeping data-parallel replicas bit-identical: every rank must constrain with the same numbers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch import distributed as dist

from lipreg.layers import Size, largest


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def take_from_first_rank(tensors: Sequence[Tensor], via: torch.device) -> None:
    """Overwrite the vectors with those of rank 0, in one message, as DDP does with buffers before each forward."""
    message = torch.cat(list(tensors)).to(via)
    dist.broadcast(message, 0)
    torch._foreach_copy_(list(tensors), message.split([len(tensor) for tensor in tensors]))


def largest_on_any_rank(sizes: dict[str, Size]) -> dict[str, Size]:
    everyone = [sizes] * dist.get_world_size()
    dist.all_gather_object(everyone, sizes)
    return {name: largest(*(rank.get(name, ()) for rank in everyone)) for name in set().union(*everyone)}
