"""Input noise in proportion to each class's spread: Algorithm 1 of Sharma et al."""

import numpy as np
import torch
from torch import Tensor


def add_noise(x: Tensor, y: Tensor, level: float, generator: np.random.Generator) -> Tensor:
    """Return ``x + level * std_c * N(0, I)``, where ``std_c`` is each feature's deviation in the sample's class.

    Args:
        x: The samples, along the first axis. They are not changed.
        y: Their classes. A continuous target has none, so the deviation is then taken over all samples.
        level: The paper's noise factor ``t``.
        generator: The only source of randomness.

    Example:
        >>> x, y = torch.tensor([[0.0, 5.0], [2.0, 5.0]]), torch.tensor([0, 0])
        >>> add_noise(x, y, 1.0, np.random.default_rng(0))[:, 1]  # a constant feature stays as it is
        tensor([5., 5.])
    """
    classes = torch.zeros(len(y), dtype=torch.long) if y.is_floating_point() else y
    noisy = torch.from_numpy(generator.standard_normal(x.shape, dtype=np.float32))
    for rows in classes.argsort(stable=True).split(classes.unique(return_counts=True)[1].tolist()):
        clean = x[rows].float()
        noisy[rows] = clean.addcmul(noisy[rows], clean.std(0, correction=0), value=level)
    return noisy
