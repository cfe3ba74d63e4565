"""Users' arrays, ``.npz`` files and Datasets."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import Dataset, IterableDataset

from lipreg.data.examples import Examples
from lipreg.data.memory import require_memory, require_memory_to_unzip
from lipreg.data.targets import MAX_CLASSES

_CHANNEL_COUNTS = (1, 3, 4)


def from_arrays(x: Any, y: Any) -> Examples:
    """Check and wrap samples and their targets. Rows of features are standardized; uint8 images are pixels."""
    x, y = _to_numpy(x), _to_numpy(y)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if x.ndim == 0 or y.ndim != 1 or len(x) != len(y) or x.size == 0:
        raise ValueError(f"x needs one or more samples and y one target for each, got shapes {x.shape} and {y.shape}.")
    if x.dtype.kind not in "biuf":
        raise ValueError(f"x must hold numbers, not {x.dtype}. Pass a table with text as a DataFrame, with target=.")
    if y.dtype.kind == "O":
        y = np.array([np.nan if label is None else label for label in y.tolist()], dtype=object)
        _require(y == y, "y", "a missing value")
        y = np.array(y.tolist())
    if y.dtype.kind not in "biuf":
        y = y.astype(str)  # such as bytes or dates: a stored model keeps its labels as numbers or text
    for name, values in (("x", x), ("y", y)):
        if values.dtype.kind == "f":
            finite = np.isfinite(values).reshape(len(values), -1).all(1)
            _require(finite, name, "NaN or infinity")
    if x.dtype == np.uint8 and x.ndim in (3, 4):
        return Examples(channels_first(x), y, scaling="pixels")
    return Examples(x.reshape(len(x), -1), y) if x.ndim <= 2 else Examples(x, y, scaling="none")


def channels_first(images: np.ndarray) -> np.ndarray:
    """View grey or channels-last images as ``(m, channels, height, width)``."""
    if images.ndim == 3:
        return images[:, None]
    is_last = images.shape[3] in _CHANNEL_COUNTS and images.shape[1] not in _CHANNEL_COUNTS
    return images.transpose(0, 3, 1, 2) if is_last else images


def read_samples(source: Any) -> np.ndarray:
    """Read samples that have no targets: an array, or the ``x`` of an ``.npz`` file."""
    if isinstance(source, Path):
        with _open_npz(source) as (archive, keys):
            if "x" not in keys:
                raise ValueError(f"{source} holds {archive.files}. It needs the new samples as x.")
            source = archive[keys["x"]]
    return np.asarray(from_arrays(source, np.zeros(len(source))).x)


@contextmanager
def _open_npz(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield the archive, and its keys by their lower-case form. Nothing is unpickled."""
    if path.exists() and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz archive, which is the only kind of file for arrays and images.")
    with np.load(path, allow_pickle=False) as archive:
        require_memory_to_unzip(path)
        yield archive, {key.lower(): key for key in archive.files}


def read_npz(path: Path) -> Examples:
    """Read ``x`` and ``y``, or ``x_train``, ``y_train``, ``x_test`` and ``y_test``."""
    with _open_npz(path) as (archive, keys):
        if {"x", "y"} <= keys.keys():
            return from_arrays(archive[keys["x"]], archive[keys["y"]])
        if not {"x_train", "y_train", "x_test", "y_test"} <= keys.keys():
            raise ValueError(f"{path} holds {archive.files}. It needs x and y, or x_train, y_train, x_test and y_test.")
        train, test = (from_arrays(archive[keys[f"x_{s}"]], archive[keys[f"y_{s}"]]) for s in ("train", "test"))
    x, y = np.concatenate([train.x, test.x]), np.concatenate([train.y, test.y])
    return replace(train, x=x, y=y, test_rows=len(test.y))


def from_dataset(dataset: Dataset[Any]) -> Examples:
    """Read every ``(x, y)`` pair once. The Dataset's own scaling and class numbers are kept."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or len(dataset) == 0:
        raise ValueError("A Dataset must have a length above zero, and items that can be read by index.")
    with isolate_rng():
        torch.manual_seed(0)  # random transforms must give the same samples on every rank
        first, _ = _read_pair(dataset, 0)
        require_memory(first.nbytes * len(dataset), "The Dataset", "Use a Subset of it.")
        x, targets = np.empty((len(dataset), *first.shape), first.dtype), []
        for index in range(len(dataset)):
            sample, target = _read_pair(dataset, index)
            if sample.shape != first.shape:
                raise ValueError(f"Item {index} of the Dataset has shape {sample.shape}, but item 0 {first.shape}.")
            x[index] = sample
            targets.append(target)
    examples = from_arrays(x, np.stack(targets))
    if not np.array_equal(first, x[0]):
        rank_zero_warn("The Dataset has a random transform, but is read only once. For crops and flips: augment=True.")
    if examples.scaling == "standard":
        examples = replace(examples, scaling="none")
    if examples.y.dtype.kind in "iu" and examples.y.min() >= 0 and 0 < examples.y.max() < MAX_CLASSES:
        return replace(examples, task="classification", num_classes=int(examples.y.max()) + 1)
    return examples


def _read_pair(dataset: Dataset[Any], index: int) -> tuple[np.ndarray, np.ndarray]:
    item = dataset[index]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ValueError(f"Each item of a Dataset must be a pair (x, y), but item {index} is not.")
    return _to_numpy(item[0]), _to_numpy(item[1])


def _to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _require(valid: np.ndarray, name: str, fault: str) -> None:
    if not valid.all():
        raise ValueError(
            f"{name} has {fault} in {(~valid).sum()} of its rows, first in row {valid.argmin()}. Remove or fill them, "
            "or pass a DataFrame with target=, whose missing values are filled."
        )
