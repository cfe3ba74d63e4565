"""The fixed sample on which the monitor takes the measures that need data."""

import random
from collections.abc import Callable, Iterator, Sequence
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
_CHEAP_VALUES = 2**20  # a sample may have this many input values, however short the epoch is
_EPOCH_SHARE = 1 / 100  # or this share of an epoch's rows: measuring a row costs 3 to 10 times training on it


@dataclass(frozen=True)
class Source:
    """The data of a running stage, and how its steps get them.

    Attributes:
        batch_size: ``None`` where the data set gives whole batches.
        batches: How many batches this process runs in an epoch.
        prepare: Turns the loader's batch into what a step gets, on the ``device``.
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

    @property
    def rows(self) -> Sequence[int]:
        """The data set's indices that the loader uses: all, unless its sampler holds a subset."""
        return getattr(original_sampler(self.loader.sampler), "indices", range(len(self.loader.dataset)))

    def draw(self, size: int) -> Iterator[Any]:
        """Batches of up to ``size`` samples in all.

        They come from the data set and not through its sampler, so every epoch, run and rank gets the same ones.
        """
        loader, rows = self.loader, self.rows
        chosen = sorted(random.Random(0).sample(range(len(rows)), min(size, len(rows))))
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


def drawn_sample(model: nn.Module, source: Source, read: Callable[[Any], Example], size: int | None) -> list[Example]:
    """The sample of indexed data. Without a ``size``, a first draw shows how large the samples are."""
    if size is None:
        count = min(_FEWEST_SAMPLES, len(source.rows))
        inputs = [read(batch)[0].input for batch in source.draw(count)]
        size = _affordable_size(model, source, inputs, count)
    return [read(batch) for batch in source.draw(size)]


def one_batch_sample(model: nn.Module, source: Source, example: Example, size: int | None) -> list[Example]:
    """A batch as the sample. It is cut short only if its first axis is known to count the samples."""
    call, targets = example
    count = source.batch_size or len(call.input)
    size = size or _affordable_size(model, source, [call.input], count)
    if size >= count or len(call.input) != count:
        return [example]
    return [(call.rows(slice(size)), None if targets is None else targets[:size])]


def _affordable_size(model: nn.Module, source: Source, inputs: Sequence[Tensor], count: int) -> int:
    """The default number of samples, judged from ``inputs``, which hold ``count`` samples.

    It is the larger of what `_CHEAP_VALUES` and `_EPOCH_SHARE` allow. A token counts as its embedding's width.
    """
    modules = () if inputs[0].is_floating_point() else model.modules()
    width = max((module.embedding_dim for module in modules if isinstance(module, nn.Embedding)), default=1)
    cheap = _CHEAP_VALUES * count / (width * sum(x.numel() for x in inputs))
    share = _EPOCH_SHARE * source.batches * (source.batch_size or count)
    return int(min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, cheap, share)))


@contextmanager
def fixed_randomness(device: torch.device) -> Iterator[None]:
    """Seed the global generators, and give them their states back afterwards."""
    with isolate_rng(include_cuda=device.type == "cuda"):
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        yield
