"""Batches from `NoisyDataModule`, against the usual DataLoader."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.harness import Contenders, Row, faster
from lipreg import NoisyDataModule

IMAGES = 5_000


def _epochs(loaders: dict[str, Iterable[object]]) -> Contenders:
    return {name: partial(deque, loader, maxlen=0) for name, loader in loaders.items()}


def _ours(x: np.ndarray, y: np.ndarray, batch_size: int, augment: bool) -> DataLoader:
    data = NoisyDataModule((x, y), batch_size=batch_size, augment=augment, val_split=0.0, test_split=0.0)
    return data.train_dataloader()


def _augmented_images(batch_size: int) -> Contenders:
    from torchvision import datasets, transforms

    x, y = np.random.default_rng(0).integers(256, size=(IMAGES, 32, 32, 3), dtype=np.uint8), np.arange(IMAGES) % 10
    cifar = datasets.CIFAR10.__new__(datasets.CIFAR10)  # torchvision's own class, on made-up images
    cifar.data, cifar.targets, cifar.target_transform = x, y.tolist(), None
    cifar.transform = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.5] * 3, [0.5] * 3),
        ]
    )
    usual = DataLoader(cifar, batch_size, shuffle=True, num_workers=2, persistent_workers=True)
    return _epochs({"lipreg": _ours(x, y, batch_size, augment=True), "torchvision": usual})


def _table(rows: int, features: int) -> Contenders:
    x, y = np.random.default_rng(0).standard_normal((rows, features), dtype=np.float32), np.arange(rows) % 2
    usual = DataLoader(TensorDataset(torch.from_numpy(x), torch.from_numpy(y)), 128, shuffle=True)
    return _epochs({"lipreg": _ours(x, y, 128, augment=False), "TensorDataset": usual})


def rows() -> Iterator[Row]:
    for size in (50, 100):
        contenders = partial(_augmented_images, size)
        yield Row("augmented CIFAR batches", f"batch {size}, 2 workers", contenders, (faster("torchvision", 20),))
    for case, shape in {"Adult's size": (29_304, 14), "Covertype's width": (100_000, 54)}.items():
        yield Row("tabular batches", case, partial(_table, *shape), (faster("TensorDataset", 10),))
