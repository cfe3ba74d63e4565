"""Keeping data-parallel replicas bit-identical: whatever changes a weight must be the same on every rank."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch import distributed as dist

from lipreg.internals.torch import foreach_copy_
from lipreg.norms import Size


class Replicas:
    """The ranks that hold copies of the model. In a single process, every method does nothing."""

    def __init__(self) -> None:
        self.are_several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def broadcast(self, tensors: Sequence[Tensor], device: torch.device | None = None) -> None:
        """Overwrite the tensors with those of rank 0, in one message on their device or the given one."""
        if self.are_several and tensors:
            message = torch.cat([tensor.reshape(-1) for tensor in tensors]).to(device)
            dist.broadcast(message, 0)
            parts = message.split([tensor.numel() for tensor in tensors])
            foreach_copy_(list(tensors), [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)])

    def least(self, values: list[float], device: torch.device) -> list[float]:
        """Each value's minimum over the ranks."""
        if not self.are_several:
            return values
        dist.all_reduce(message := torch.tensor(values, dtype=torch.float64, device=device), dist.ReduceOp.MIN)
        return message.tolist()

    def pooled(self, sizes: dict[str, list[Size]]) -> dict[str, list[Size]]:
        """The input sizes that any rank has seen."""
        if not self.are_several:
            return sizes
        everyone = [sizes] * dist.get_world_size()
        dist.all_gather_object(everyone, sizes)
        return {name: [size for rank in everyone for size in rank.get(name, ())] for name in set().union(*everyone)}
