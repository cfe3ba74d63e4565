"""Centring a network's input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lipreg.checks import whole_number


class Center(nn.Module):
    """Subtract from each feature its mean over all the training batches so far.

    A shift changes no distance, so bounds and certified radii stay in the units of the input. Orthogonal layers cannot
    shrink the large mean that images share, and learn faster without it.

    Args:
        features: The number of features of one sample, or its shape.

    Examples:
        >>> Center(2)(torch.tensor([[1.0, 10.0], [3.0, 10.0]]))
        tensor([[-1.,  0.],
                [ 1.,  0.]])
    """

    mean: Tensor
    count: Tensor

    def __init__(self, features: int | Sequence[int]) -> None:
        super().__init__()
        shape = features if isinstance(features, Sequence) else [features]
        self.register_buffer("mean", torch.zeros([whole_number("features", size) for size in shape]))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        """In training mode, add the batch to the mean first."""
        if x.shape[1:] != self.mean.shape:
            sizes = ", ".join(map(str, self.mean.shape))
            raise ValueError(f"Center needs a (batch, {sizes}) input, got shape {tuple(x.shape)}.")
        if self.training and len(x):
            self.count += len(x)
            self.mean += (x.detach().mean(0) - self.mean) * (len(x) / self.count)
        return x - self.mean
