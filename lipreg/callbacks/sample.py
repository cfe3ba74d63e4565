"""The fixed sample on which the monitor takes the measures that need data."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lipreg.functional.outputs import Pair

Unpack = Callable[[Any], Any]


@contextmanager
def fixed_randomness(device: torch.device) -> Iterator[None]:
    """Seed the global generators, and give them their states back afterwards."""
    with isolate_rng(include_cuda=device.type == "cuda"):
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        yield


def draw_batches(trainer: Trainer, pl_module: LightningModule, size: int) -> list[Any]:
    """Up to `size` samples of the running stage's data, prepared as its steps get them; none if it has no index.

    They are read from the data set and not through its sampler, so every epoch, run and rank gets the same ones.
    """
    loader = _loader(trainer)
    if not (hasattr(loader, "collate_fn") and loader.batch_size) or isinstance(loader.dataset, IterableDataset):
        return []
    sampler = getattr(getattr(loader.sampler, "dataset", None), "_sampler", loader.sampler)  # under Lightning's wrapper
    rows = getattr(sampler, "indices", range(len(loader.dataset)))  # a sampler may hold the split
    chosen = sorted(random.Random(0).sample(range(len(rows)), min(size, len(rows))))
    reader = DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=[int(rows[position]) for position in chosen],
        collate_fn=loader.collate_fn,
        num_workers=min(loader.num_workers, 1),  # a data set that is made for workers may open files there
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    with fixed_randomness(pl_module.device):
        batches = (pl_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(each)) for each in reader)
        return [trainer.strategy.batch_to_device(batch) for batch in batches]


def as_pair(batch: Any, unpack: Unpack | None) -> Pair:
    """The inputs and the targets, if any, of a tensor or of a sequence that starts with them."""
    batch = unpack(batch) if unpack else batch
    x, y, *_ = (*batch, None) if isinstance(batch, tuple | list) else (batch, None)
    if not isinstance(x, Tensor):
        raise TypeError(f"its input would be a {type(x).__name__}, not a tensor")
    return x, y if isinstance(y, Tensor) else None


def _loader(trainer: Trainer) -> Any:
    if trainer.state.fn == "fit":
        return trainer.train_dataloader
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    return loaders[0] if isinstance(loaders, list | tuple) else loaders
