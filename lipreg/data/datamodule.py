"""The LightningDataModule: read a source, split it, scale it, and add noise to the training rows."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from typing_extensions import override

from lipreg.checks import number, one_of, whole_number
from lipreg.data.batches import BatchLoader, EpochShuffle, Samples, TrainingLoader
from lipreg.data.examples import DECIMAL_MARKS, HALF_TEST, Columns, Examples, Task, column_names
from lipreg.data.memory import require_memory
from lipreg.data.noise import NOISE_KINDS, NoiseKind, add_noise, redraw_labels
from lipreg.data.preprocessing import Preprocessing
from lipreg.data.seeding import Stream
from lipreg.data.sources import read_source, source_kind
from lipreg.data.splits import split_rows, subsample
from lipreg.data.targets import code_target


class NoisyDataModule(LightningDataModule):
    """Data whose training split carries noise, on its inputs or on its labels.

    The noise is drawn once, and test data stays clean. The split, the noise, the batch order and the augmentation
    depend only on ``seed`` and the epoch.

    Args:
        source: A data set's name (see ``lipreg.data.NAMES``), the path of a CSV, Excel, Parquet or ``.npz`` file,
            a DataFrame, ``(x, y)`` arrays, or a Dataset of ``(x, y)`` pairs.
        noise: The noise level.
        noise_kind: With ``"class"`` each training sample becomes ``x + noise * std * N(0, I)``, where ``std`` is each
            feature's deviation in the sample's class (Algorithm 1 of Sharma et al.). ``"feature"`` takes the deviation
            over all training rows, and so gives no label away. ``"label"`` redraws the share ``noise`` of the training
            and validation labels.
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
        augment: Whether training images are cropped and flipped at random, or with ``"flip"`` only flipped. By default
            CIFAR's are cropped and flipped, and no others.
        eval_batch_size: The samples in a validation or test batch, by default ``batch_size``.
        data_dir: Where named sets are looked for and downloaded to.

    Attributes:
        input_shape: The shape of one sample. This and the following exist after ``setup()``.
        num_classes: The number of classes, or None for a continuous target.
        classes: The label of each class index, or None for a continuous target.
        feature_names: The name of each input feature of a table, otherwise None.
        numeric_features: A mask of ``input_shape`` that is False where a feature stands for a category.
        preprocessing: What was learnt from the training rows: the scaling, the categories and the classes.
        fixed_test_set: Whether the source has a test set of its own, from which every seed takes its test rows.
        train: The noisy training split, unshuffled and unaugmented; ``x, y = data.train[:]`` gives all of it.
        val: The validation split.
        test: The test split.

    Examples:
        >>> data = NoisyDataModule("digits", noise=3.0)
        >>> data.setup()
        >>> data.input_shape, data.num_classes, len(data.train)
        ((64,), 10, 1079)
    """

    input_shape: tuple[int, ...]
    num_classes: int | None
    classes: list[Any] | None
    feature_names: list[str] | None
    numeric_features: Tensor
    preprocessing: Preprocessing
    fixed_test_set: bool
    train: Samples
    val: Samples
    test: Samples

    def __init__(
        self,
        source: Any,
        *,
        noise: float = 0.0,
        noise_kind: NoiseKind = "class",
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
        augment: bool | Literal["flip"] | None = None,
        eval_batch_size: int | None = None,
        data_dir: str | os.PathLike = "~/.cache/lipreg",
    ) -> None:
        super().__init__()
        self.source, self.data_dir = source, Path(data_dir).expanduser()
        target = None if target is None else str(target)
        self.columns = Columns(target, column_names(drop), column_names(categorical), decimal)
        self.noise, self.noise_kind, self.seed, self.task = noise, noise_kind, seed, task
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
        self.fixed_test_set = examples.test_rows > 0
        self.num_classes = None if self.classes is None else len(self.classes)
        strata = np.zeros(len(y), dtype=int) if self.classes is None else y
        splits = split_rows(examples, strata, self.val_split, self.test_split, self.seed)
        limits = self.max_train_rows, self.max_eval_rows, self.max_eval_rows
        train, val, test = (subsample(r, strata, limit, self.seed) for r, limit in zip(splits, limits, strict=True))

        self.preprocessing = Preprocessing.fit(examples, train, y, self.classes, self.standardize)
        encoder = self.preprocessing.encoder
        self.input_shape, self.feature_names = encoder.shape, encoder.names
        self.numeric_features = torch.from_numpy(encoder.numeric_features())
        if self.preprocessing.target:
            y = self.preprocessing.target(y)
        self.train, self.val, self.test = (
            Samples(torch.from_numpy(encoder(examples.x.take(rows, axis=0))), torch.from_numpy(y[rows]), encoder.pixels)
            for rows in (train, val, test)
        )
        if self.noise:
            self._add_noise()
        self._ready = True

    def transform(self, rows: Any) -> Tensor:
        """Turn new rows, in the source's form (a table, or an array of samples), into the model's inputs."""
        self.setup()
        samples, _ = self.preprocessing.read(rows)
        return self.preprocessing.inputs(samples)

    def decode(self, output: Tensor) -> list[Any]:
        """Turn the model's outputs into labels, or into values in the target's own units."""
        self.setup()
        return self.preprocessing.decode(output)

    @override
    def train_dataloader(self) -> TrainingLoader:
        self.setup()
        assert self._examples is not None
        augment = self._examples.augment if self.augment is None else self.augment
        if augment and len(self.input_shape) != 3:
            raise ValueError(f"augment={augment!r} needs images, but a sample has shape {self.input_shape}.")
        samples = replace(self.train, augmentation_seed=self.seed if augment else None, crops=augment != "flip")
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

    def _add_noise(self) -> None:
        generator = Stream.NOISE.generator(self.seed)
        if self.noise_kind == "label":
            choices = self.train.y if self.num_classes is None else torch.arange(self.num_classes)
            for split in (self.train, self.val):
                split.y = redraw_labels(split.y, choices, self.noise, generator)
            return
        require_memory(4 * self.train.x.numel(), "The noisy training split", "Set max_train_rows.")
        x, features = self.train.x.float(), self.preprocessing.encoder.noisy
        if x[:, features].numel():
            classes = self.train.y if self.noise_kind == "class" else None
            x[:, features] = add_noise(x[:, features], classes, self.noise, generator)
        self.train.x = x

    def _check_arguments(self) -> None:
        number("noise", self.noise, zero=True)
        if one_of("noise_kind", self.noise_kind, NOISE_KINDS) == "label" and self.noise > 1:
            raise ValueError(f"With noise_kind='label', noise is a share of the labels, 1 at most, got {self.noise!r}.")
        whole_number("seed", self.seed, least=0)
        whole_number("batch_size", self.batch_size)
        for name, least in {"eval_batch_size": 1, "max_train_rows": 2, "max_eval_rows": 1}.items():
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least)
        if self.val_split not in (None, HALF_TEST):
            number(f"val_split, unless it is {HALF_TEST!r},", self.val_split, zero=True, below=1)
        number("test_split", self.test_split, zero=True, below=1)
        one_of("augment", self.augment, (True, False, "flip", None))
        one_of("task", self.task, (*get_args(Task), None))
        one_of("decimal", self.columns.decimal, DECIMAL_MARKS)
