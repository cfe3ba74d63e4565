"""Weights that FSDP2 has spread over several ranks. A shard's norm is not the layer's norm."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, found without the cost of importing that class."""
    return hasattr(tensor, "full_tensor")


def gathered(tensor: Any) -> Tensor:
    """The whole tensor, detached. For a sharded one, every rank must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def local_part(tensor: Any) -> Tensor:
    """The entries that this rank stores. Writing to them goes unnoticed by autograd."""
    return (tensor.detach().to_local() if is_sharded(tensor) else tensor).data


@contextmanager
def updating(sharded: Any) -> Iterator[Tensor]:
    """Yield the whole tensor, and write each rank's part of it back."""
    from torch.distributed.tensor import distribute_tensor

    whole = gathered(sharded)
    yield whole
    spread = distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None)
    local_part(sharded).copy_(spread.to_local())
