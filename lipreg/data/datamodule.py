"""The LightningDataModule: read a source, split it, scale it, and add noise to the training rows."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from typing_extensions import override

from lipreg.data.arrays import from_arrays
from lipreg.data.batches import BatchLoader, EpochShuffle, Samples, TrainingLoader, as_input
from lipreg.data.examples import HALF_TEST, Columns, Examples, Task
from lipreg.data.features import ArrayEncoder, Standardizer, TableEncoder
from lipreg.data.memory import require_memory
from lipreg.data.noise import add_noise
from lipreg.data.seeding import Stream
from lipreg.data.sources import read_source, source_kind
from lipreg.data.splits import split_rows, subsample
from lipreg.data.targets import code_target


class NoisyDataModule(LightningDataModule):
    """Data whose training split carries Gaussian noise in proportion to each class's spread.

    Each training sample becomes ``x + noise * std_c * N(0, I)``, once, where ``std_c`` is the per-feature deviation
    of its class (Algorithm 1 of Sharma et al.). Validation and test data stay clean. The split, the noise, the batch
    order and the augmentation depend only on ``seed`` and the epoch.

    Args:
        source: A data set's name (see ``lipreg.data.NAMES``), the path of a CSV, Parquet or ``.npz`` file, a
            DataFrame, ``(x, y)`` arrays, or a Dataset of ``(x, y)`` pairs.
        noise: The noise level.
        batch_size: The samples in a training batch.
        seed: The seed of everything random.
        target: The column of a table to predict.
        drop: Columns of a table to leave out.
        categorical: Columns of a table that are categories, although they look like numbers.
        decimal: A text table's decimal mark, ``"."`` or ``","``, where its numbers could be read either way.
        task: ``"classification"`` or ``"regression"``, if the target's values would suggest the other.
        val_split: The share of rows for validation, or ``"half_test"`` for half of the test rows. By default a
            named set's split in the papers, otherwise 0.2.
        test_split: The share of rows for testing, if the source has no test set of its own.
        max_train_rows: Train on a random sample of at most this many rows.
        max_eval_rows: Validate and test on random samples of at most this many rows each.
        standardize: Whether rows of features, and a continuous target, get zero mean and unit deviation.
        augment: Whether training images are cropped and flipped at random. By default only CIFAR's are.
        eval_batch_size: The samples in a validation or test batch, by default ``batch_size``.
        data_dir: Where named sets are looked for and downloaded to.

    Attributes:
        input_shape: The shape of one sample. This and the following exist after ``setup()``.
        num_classes: The number of classes, or None for a continuous target.
        classes: The label of each class index, or None for a continuous target.
        feature_names: The name of each input feature of a table, otherwise None.
        train: The noisy training split, unshuffled and unaugmented; ``x, y = data.train[:]`` gives all of it.
        val: The validation split.
        test: The test split.

    Example:
        >>> data = NoisyDataModule("digits", noise=3.0)
        >>> data.setup()
        >>> data.input_shape, data.num_classes, len(data.train)
        ((64,), 10, 1079)
    """

    input_shape: tuple[int, ...]
    num_classes: int | None
    classes: list[Any] | None
    feature_names: list[str] | None
    train: Samples
    val: Samples
    test: Samples

    def __init__(
        self,
        source: Any,
        *,
        noise: float = 0.0,
        batch_size: int = 128,
        seed: int = 0,
        target: str | None = None,
        drop: str | Sequence[str] = (),
        categorical: str | Sequence[str] = (),
        decimal: Literal[".", ","] | None = None,
        task: Task | None = None,
        val_split: float | Literal["half_test"] | None = None,
        test_split: float = 0.2,
        max_train_rows: int | None = None,
        max_eval_rows: int | None = None,
        standardize: bool = True,
        augment: bool | None = None,
        eval_batch_size: int | None = None,
        data_dir: str | os.PathLike = "~/.cache/lipreg",
    ) -> None:
        super().__init__()
        self.source, self.data_dir = source, Path(data_dir).expanduser()
        self.columns = Columns(target, _names(drop), _names(categorical), decimal)
        self.noise, self.seed, self.task = noise, seed, task
        self.batch_size, self.eval_batch_size = batch_size, eval_batch_size
        self.val_split, self.test_split = val_split, test_split
        self.max_train_rows, self.max_eval_rows = max_train_rows, max_eval_rows
        self.standardize, self.augment = standardize, augment
        self._examples: Examples | None = None
        self._ready = False
        source_kind(source, self.columns)
        self._check_arguments()

    def variant(self, *, noise: float, seed: int) -> Self:
        """Return the same data under another noise level and seed, without reading the source again."""
        self.prepare_data()
        other = copy.copy(self)
        other.noise, other.seed, other.trainer, other._ready = noise, seed, None, False
        other._check_arguments()
        other.setup()
        return other

    @override
    def prepare_data(self) -> None:
        """Read the source, downloading it if need be."""
        if self._examples is None:
            self._examples = read_source(self.source, self.columns, self.data_dir)

    @override
    def setup(self, stage: str | None = None) -> None:
        """Build the three splits. A second call does nothing."""
        if self._ready:
            return
        self.prepare_data()
        examples = self._examples
        assert examples is not None
        y, self.classes = code_target(examples, self.task)
        self.num_classes = None if self.classes is None else len(self.classes)
        strata = np.zeros(len(y), dtype=int) if self.classes is None else y
        splits = split_rows(examples, strata, self.val_split, self.test_split, self.seed)
        limits = self.max_train_rows, self.max_eval_rows, self.max_eval_rows
        train, val, test = (subsample(r, strata, limit, self.seed) for r, limit in zip(splits, limits, strict=True))

        self._fit_encoder(examples, train)
        if self.classes is None:
            self._target_scaler = Standardizer(y[train], scale=self.standardize, clip=False)
            y = self._target_scaler(y)
        self.train, self.val, self.test = (
            Samples(self._encode(examples.x.take(rows, axis=0)), torch.from_numpy(y[rows]), self._encoder.pixels)
            for rows in (train, val, test)
        )
        if self.noise:
            self._add_noise()
        self._ready = True

    def transform(self, rows: Any) -> Tensor:
        """Turn new rows, in the source's form (a table, or an array of samples), into the model's inputs."""
        self.setup()
        if isinstance(self._encoder, TableEncoder):
            from lipreg.data.tables import read_like

            assert self._examples is not None
            rows = read_like(rows, self._examples, self.columns)
        else:
            rows = from_arrays(rows, np.zeros(len(rows))).x
        return as_input(self._encoder(rows), self._encoder.pixels)

    def decode(self, output: Tensor) -> list[Any]:
        """Turn the model's outputs into labels, or into values in the target's own units."""
        self.setup()
        if self.classes is not None:
            return [self.classes[index] for index in output.argmax(1).tolist()]
        return self._target_scaler.invert(output.double().numpy(force=True).ravel()).tolist()

    @override
    def train_dataloader(self) -> TrainingLoader:
        self.setup()
        assert self._examples is not None
        augment = self._examples.augment if self.augment is None else self.augment
        if augment and len(self.input_shape) != 3:
            raise ValueError(f"augment=True needs images, but a sample has shape {self.input_shape}.")
        samples = replace(self.train, augmentation_seed=self.seed if augment else None)
        return TrainingLoader(samples, batch_size=self.batch_size, sampler=EpochShuffle(len(samples), self.seed))

    @override
    def val_dataloader(self) -> BatchLoader:
        return self.evaluation_loader("val")

    @override
    def test_dataloader(self) -> BatchLoader:
        return self.evaluation_loader("test")

    @override
    def predict_dataloader(self) -> BatchLoader:
        return self.evaluation_loader("test")

    def evaluation_loader(self, split: Literal["train", "val", "test"]) -> BatchLoader:
        """Serve a split in its stored order, with no augmentation. ``"train"`` has its noise."""
        self.setup()
        return BatchLoader(getattr(self, split), batch_size=self.eval_batch_size or self.batch_size)

    def _fit_encoder(self, examples: Examples, train: np.ndarray) -> None:
        scaling = "none" if examples.scaling == "standard" and not self.standardize else examples.scaling
        rows = examples.x.take(train, axis=0)
        self._encoder = (
            ArrayEncoder(rows, scaling)
            if isinstance(rows, np.ndarray)
            else TableEncoder(rows, scaling, examples.ordinal)
        )
        self.input_shape, self.feature_names = self._encoder.shape, self._encoder.names

    def _encode(self, rows: Any) -> Tensor:
        return torch.from_numpy(self._encoder(rows))

    def _add_noise(self) -> None:
        require_memory(4 * self.train.x.numel(), "The noisy training split", "Set max_train_rows.")
        x, features = self.train.x.float(), self._encoder.noisy
        if x[:, features].numel():
            x[:, features] = add_noise(x[:, features], self.train.y, self.noise, Stream.NOISE.generator(self.seed))
        self.train.x = x

    def _check_arguments(self) -> None:
        if not (isinstance(self.noise, Real) and 0 <= self.noise < math.inf):
            raise ValueError(f"noise must be a finite number, zero or more, got {self.noise!r}.")
        least = {"seed": 0, "batch_size": 1, "eval_batch_size": 1, "max_train_rows": 2, "max_eval_rows": 1}
        for name, minimum in least.items():
            value = getattr(self, name)
            optional = value is None and name not in ("seed", "batch_size")
            if not optional and not (isinstance(value, Integral) and int(value) >= minimum):
                raise ValueError(f"{name} must be a whole number, {minimum} or more, got {value!r}.")
        if self.val_split not in (None, HALF_TEST) and not _is_share(self.val_split):
            raise ValueError(f"val_split must be at least 0 and below 1, or {HALF_TEST!r}, got {self.val_split!r}.")
        if not _is_share(self.test_split):
            raise ValueError(f"test_split must be at least 0 and below 1, got {self.test_split!r}.")
        if self.task not in (None, *get_args(Task)):
            raise ValueError(f"Unknown task {self.task!r}. Choose from {get_args(Task)}.")
        if self.columns.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {self.columns.decimal!r}.")


def _names(columns: str | Sequence[str]) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(map(str, columns))


def _is_share(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < 1
