"""Noise on the inputs, as in Algorithm 1 of Sharma et al., or on the labels."""

from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

NoiseKind = Literal["class", "feature", "label"]
NOISE_KINDS: tuple[NoiseKind, ...] = get_args(NoiseKind)


def add_noise(x: Tensor, y: Tensor | None, level: float, generator: np.random.Generator) -> Tensor:
    """Return ``x + level * std_c * N(0, I)``, where ``std_c`` is each feature's deviation in the sample's class.

    Args:
        x: The samples, along the first axis. They are not changed.
        y: Their classes. With None or a continuous target, the deviation is taken over all samples.
        level: The paper's noise factor ``t``.
        generator: The only source of randomness.

    Examples:
        >>> x, y = torch.tensor([[0.0, 5.0], [2.0, 5.0]]), torch.tensor([0, 0])
        >>> add_noise(x, y, 1.0, np.random.default_rng(0))[:, 1]  # a constant feature stays as it is
        tensor([5., 5.])
    """
    classes = torch.zeros(len(x), dtype=torch.long) if y is None or y.is_floating_point() else y
    noisy = torch.from_numpy(generator.standard_normal(x.shape, dtype=np.float32))
    for rows in classes.argsort(stable=True).split(classes.unique(return_counts=True)[1].tolist()):
        clean = x[rows].float()
        noisy[rows] = clean.addcmul(noisy[rows], clean.std(0, correction=0), value=level)
    return noisy


def redraw_labels(y: Tensor, choices: Tensor, share: float, generator: np.random.Generator) -> Tensor:
    """Return ``y`` with a random ``share`` of its entries drawn anew from ``choices``, perhaps to the same value.

    With equal generators, a larger share redraws the same entries in the same way, and more.
    """
    rows, drawn = generator.permutation(len(y)), generator.integers(len(choices), size=len(y))
    count = round(share * len(y))
    return y.index_put((torch.from_numpy(rows[:count]),), choices[drawn[:count]])
