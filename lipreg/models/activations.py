"""Activations for networks with a small Lipschitz constant."""

import torch
from torch import Tensor, nn

from lipreg.checks import whole_number


class GroupSort(nn.Module):
    """Sort each group of neighbouring features or channels in ascending order (Anil et al., 2019).

    It only permutes its input, so it is 1-Lipschitz in every p-norm and keeps the gradient's norm. ReLU
    discards part of that norm at each layer, which a tightly bounded network cannot make up for.

    Args:
        group_size: Features per group. It must divide the size of axis 1.

    Examples:
        >>> GroupSort()(torch.tensor([[4.0, 3.0, 1.0, 2.0]]))
        tensor([[3., 4., 1., 2.]])
    """

    def __init__(self, group_size: int = 2) -> None:
        super().__init__()
        self.group_size = whole_number("group_size", group_size, least=2)

    def forward(self, x: Tensor) -> Tensor:
        """Sort within groups along axis 1 of a `(batch, features, ...)` tensor."""
        if x.ndim < 2 or x.shape[1] % self.group_size:
            raise ValueError(
                f"GroupSort needs a (batch, features, ...) input whose features are a multiple of "
                f"group_size={self.group_size}, got shape {tuple(x.shape)}."
            )
        groups = x.unflatten(1, (-1, self.group_size))
        # An exported graph keeps the plain sort, which `lipschitz_bound` knows to be a permutation.
        if self.group_size > 2 or torch.compiler.is_exporting():
            return groups.sort(dim=2).values.flatten(1, 2)
        # One comparison orders a pair. Its backward pass is also far cheaper than that of minimum and maximum.
        swap = torch.gt(*groups.unbind(2))
        return groups.gather(2, torch.stack([swap, ~swap], dim=2).long()).flatten(1, 2)

    def extra_repr(self) -> str:
        """Show the group size when the module is printed."""
        return f"group_size={self.group_size}"


class HalfAbs(nn.Module):
    """Take the absolute value of every other feature or channel, starting with the first.

    Between orthogonal layers it is as expressive as sorting pairs, which is this function in a basis rotated by 45
    degrees. It keeps the gradient's norm too, and is several times faster than `GroupSort`.

    Examples:
        >>> HalfAbs()(torch.tensor([[-1.0, -2.0, 3.0, 4.0]]))
        tensor([[ 1., -2.,  3.,  4.]])
    """

    def forward(self, x: Tensor) -> Tensor:
        """Act along axis 1 of a `(batch, features, ...)` tensor."""
        if x.ndim < 2:
            raise ValueError(f"HalfAbs needs a (batch, features, ...) input, got shape {tuple(x.shape)}.")
        slopes = (torch.arange(x.shape[1], device=x.device) % 2 * 2 - 1).to(x.dtype)  # below zero: -1, 1, -1, ...
        # `lipschitz_bound` knows PReLU, so export that. Training avoids it, as its backward pass is slow on a CPU.
        if torch.compiler.is_exporting():
            return nn.functional.prelu(x, slopes)
        signs = x.new_ones(()).copysign(x.detach())
        return x * signs.maximum(slopes.view(-1, *[1] * (x.ndim - 2)))
