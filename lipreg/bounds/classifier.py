"""How `certify` and `attack` read a loader's batches and a classifier's outputs."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lipreg.bounds.inspection import prepared
from lipreg.feeding import Call, read_batch

LONE_PROBABILITY = (
    "A single output is read as a logit, but this model's is a probability. "
    "Pass it without its final sigmoid, or with all classes of its softmax."
)

_AGREEMENT = 1e-2  # relative to the largest score; wide enough for the rounding of TF32


def labelled_batches(model: nn.Module, loader: Iterable[Any], input_name: str | None) -> Iterator[tuple[Call, Tensor]]:
    """Each batch as a `prepared` call and its targets."""
    call = None
    for batch in loader:
        if isinstance(batch, tuple | list) and len(batch) > 1 and isinstance(batch[-1], list | np.ndarray):
            with suppress(TypeError, ValueError):  # it may be something other than the targets, such as file names
                batch = (*batch[:-1], torch.as_tensor(batch[-1]))
        call, targets = read_batch(model, batch, input_name)
        if targets is None:
            raise TypeError("The loader's batches must be (inputs, class indices), or mappings with `labels`.")
        yield prepared(model, call), targets
    if call is None:
        raise ValueError("The loader gave no batches.")


def as_scores(outputs: Tensor, samples: int) -> Tensor:
    """The outputs as (samples, classes). A single logit z stands for the two classes (0, z)."""
    if outputs.squeeze().ndim > 1 + (samples > 1) or (samples > 1 and outputs.shape[:1] != (samples,)):
        raise ValueError(f"A classifier returns one (batch, classes) tensor, got shape {tuple(outputs.shape)}.")
    scores = outputs.reshape(samples, -1)
    return pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


def as_labels(targets: Tensor, scores: Tensor) -> Tensor:
    """The targets as checked class indices, on the device of the scores."""
    (samples, classes), values = scores.shape, targets.cpu().flatten()
    labels = values.long()
    if len(labels) != samples or not ((labels == values) & (labels >= 0) & (labels < classes)).all():
        raise ValueError(f"The targets must be one class index from 0 to {classes - 1} for each sample.")
    return labels.to(scores.device, copy=True)  # autograd cannot save an inference tensor


def check_agreement(scores: Tensor, again: Tensor, scale: float) -> None:
    """Refuse a model whose scores, of size `scale`, differ by more than rounding between two runs on a sample."""
    if scores.shape != again.shape or largest_finite(scores - again) > _AGREEMENT * scale:
        raise ValueError(
            "The model's output for a sample is random, or depends on the rest of its batch or on earlier calls."
        )


def largest_finite(values: Tensor) -> float:
    """The largest absolute value, leaving out NaN and infinity."""
    return values.nan_to_num(0, 0, 0).abs().max().item()


def gaps_to_rivals(scores: Tensor, labels: Tensor) -> Tensor:
    """By how much each sample's own class leads each other class. Its lead over itself is infinite."""
    return (scores.gather(1, labels[:, None]) - scores).scatter(1, labels[:, None], math.inf)
