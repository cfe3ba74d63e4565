"""Whole batches sliced from tensors, behind a real DataLoader so that Lightning can shard it.

The work is done in NumPy: for arrays of this size, torch spends longer on dispatch and on waking its threads.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from lipreg.data.augmentation import crop_and_flip, draw_moves
from lipreg.data.seeding import Stream

Batch = tuple[Tensor, Tensor]


def as_input(x: np.ndarray, pixels: bool) -> Tensor:
    """Wrap ``x``, with pixels scaled from 0..255 to [-1, 1]."""
    if pixels:
        x = x.astype(np.float32)
        x /= 127.5
        x -= 1
    return torch.from_numpy(x)


@dataclass(eq=False)
class Samples(Dataset[Batch]):
    """One split, in memory. ``samples[rows]`` gives the model's inputs and targets for an index, a slice or a list.

    Attributes:
        x: The inputs, before pixels are scaled.
        y: Class indices, or a continuous target.
        pixels: Whether ``x`` runs from 0 to 255, to be scaled to [-1, 1] on the way out.
        augmentation_seed: The seed of the crops and flips in training, or None for none.
        crops: Whether that augmentation has crops, or only flips.
    """

    x: Tensor
    y: Tensor
    pixels: bool = False
    augmentation_seed: int | None = None
    crops: bool = True

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: int | slice | list[int] | Tensor) -> Batch:
        return as_input(self.x[rows].numpy().copy(), self.pixels), self.y[rows].clone()

    def batch(self, rows: list[int], moves: np.ndarray | None = None) -> Batch:
        """Gather ``rows``, each cropped and flipped by its row of ``moves``."""
        index = np.array(rows)
        x = self.x.numpy().take(index, axis=0)
        if moves is not None:
            x = crop_and_flip(x, moves[index])
        return as_input(x, self.pixels), torch.from_numpy(self.y.numpy().take(index, axis=0))


class EpochShuffle(Sampler[int]):
    """A permutation that depends only on the seed and the epoch."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed, self.epoch = size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        return iter(Stream.ORDER.generator(self.seed, self.epoch).permutation(self.size).tolist())


class BatchLoader(DataLoader[Batch]):
    """Serves `Samples` a batch at a time, with no workers and no use of the global random state."""

    dataset: Samples

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        assert self.batch_sampler is not None
        return map(self.dataset.batch, self.batch_sampler)


class TrainingLoader(BatchLoader):
    """Adds augmentation, a new epoch on each pass, and a position that Lightning keeps in its checkpoints."""

    _position = (0, 0)  # the epoch, and how many of its batches have been served
    _resume_from: tuple[int, int] | None = None

    def __len__(self) -> int:
        """Count the batches, leaving out a last one of a single sample, which BatchNorm cannot train on."""
        assert self.batch_size is not None
        batches, rest = divmod(len(self.sampler), self.batch_size)  # type: ignore[arg-type]
        return batches + (rest > 1 or batches == 0)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        assert self.batch_sampler is not None
        epoch = getattr(self.sampler, "epoch", 0)
        start = self._resume_from[1] if self._resume_from and self._resume_from[0] == epoch else 0
        self._resume_from = None
        moves = None
        if (seed := self.dataset.augmentation_seed) is not None:
            moves = draw_moves(len(self.dataset), Stream.AUGMENTATION.generator(seed, epoch), self.dataset.crops)
        batches = list(self.batch_sampler)[start : len(self)]
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch + 1)  # for a plain loop, which does not set the epoch as Lightning does
        for served, rows in enumerate(batches, start + 1):
            self._position = (epoch, served)
            yield self.dataset.batch(rows, moves)

    def state_dict(self) -> dict[str, int]:
        return {"version": 1, "epoch": self._position[0], "batches": self._position[1]}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = self._resume_from = (state["epoch"], state["batches"])
