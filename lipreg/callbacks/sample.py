"""The fixed sample on which the monitor takes the measures that need data."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from lipreg.feeding import Example
from lipreg.internals.lightning import original_sampler

_MOST_SAMPLES = 256
_FEWEST_SAMPLES = 2  # a model that calls `squeeze` would lose the batch axis of one
_CHEAP_VALUES = 2**20  # input values that are measured however short the epoch is
_EPOCH_SHARE = 1 / 100  # measuring a sample costs as much as training on it three to ten times


@dataclass(frozen=True)
class Source:
    """The data of a running stage, and how its steps get them.

    Attributes:
        batch_size: ``None`` where the data set gives whole batches.
        batches: How many of them this process runs in an epoch.
        prepare: Makes of the loader's batch what a step gets, on the ``device``.
        precision: The context in which a step runs the model.
    """

    loader: Any
    batch_size: int | None
    batches: float
    device: torch.device
    prepare: Callable[[Any], Any]
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def is_indexed(self) -> bool:
        """Whether single samples can be read from it, which is not so for a stream or for several loaders."""
        is_loader = hasattr(self.loader, "collate_fn") and bool(self.batch_size)
        return is_loader and not isinstance(self.loader.dataset, IterableDataset)

    def draw(self, size: int | None) -> Iterator[Any]:
        """Batches of up to ``size`` samples in all, each read when it is asked for.

        They come from the data set and not through its sampler, so every epoch, run and rank gets the same ones.
        """
        loader = self.loader
        rows = getattr(original_sampler(loader.sampler), "indices", range(len(loader.dataset)))  # it may hold a split
        chosen = random.Random(0).sample(range(len(rows)), min(size or _MOST_SAMPLES, len(rows)))
        reader = DataLoader(
            loader.dataset,
            self.batch_size,
            sampler=[int(rows[position]) for position in chosen],
            collate_fn=loader.collate_fn,
            num_workers=min(loader.num_workers, 1),  # a data set that is made for workers may open files there
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        return map(self.prepare, reader)


def sample_of(examples: Iterable[Example], model: nn.Module, source: Source, size: int | None) -> list[Example]:
    """The first ``size`` samples, or by default as many as are cheap to measure."""
    sample, count = [], 0
    for call, targets in examples:
        size = size or _affordable_size(model, source, call.input)
        if len(call.input) > size - count:
            rows = slice(size - count)
            call, targets = call.rows(rows), None if targets is None else targets[rows]
        sample.append((call, targets))
        count += len(call.input)
        if count == size:
            break
    return sample


def _affordable_size(model: nn.Module, source: Source, x: Tensor) -> int:
    """Cheap in itself, or cheap beside an epoch. A token counts as the vector that it becomes."""
    modules = () if x.is_floating_point() else model.modules()
    width = max((module.embedding_dim for module in modules if isinstance(module, nn.Embedding)), default=1)
    share = _EPOCH_SHARE * source.batches * (source.batch_size or len(x))
    return int(min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, _CHEAP_VALUES // (x[0].numel() * width), share)))


@contextmanager
def fixed_randomness(device: torch.device) -> Iterator[None]:
    """Seed the global generators, and give them their states back afterwards."""
    with isolate_rng(include_cuda=device.type == "cuda"):
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        yield
