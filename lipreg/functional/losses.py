"""The loss for certified training."""

import torch
from torch import Tensor

from lipreg.checks import number
from lipreg.functional._tensors import per_sample, precise
from lipreg.norms import without_autocast

_SHORTEST_SQUARED = 1e-12  # the least squared distance between rows of the head: equal rows must give a finite loss


def margin_loss(logits: Tensor, labels: Tensor, head: Tensor, radius: float, temperature: float) -> Tensor:
    """A smooth hinge on each sample's l2 distance to the decision boundaries, averaged over the batch.

    With `d_j = (z_y - z_j) / ||w_y - w_j||` for each rival class `j`, it is
    `T log(1 + sum_j exp((radius - d_j) / T))`. If the layers before the head are 1-Lipschitz, the least `d_j` is the
    sample's certified radius. The head's scale does not matter, so the head needs no constraint.

    Args:
        logits: `z`, of shape `(m, classes)`. A single output is read as the logit of class 1 against class 0.
        labels: The `m` class indices `y`.
        head: The last layer's weight, with a row `w_j` for each logit. It gets a gradient too.
        radius: The distance to train for. About 1.5 to 3 times the radius to certify works well.
        temperature: `T`, in the units of the radius. Towards 0, the loss becomes `max(0, radius - min_j d_j)`.

    Examples:
        >>> head = torch.tensor([[3.0, 0.0], [0.0, 4.0]])
        >>> margin_loss(torch.tensor([[6.0, 1.0]]), torch.tensor([0]), head, radius=3.0, temperature=0.01)
        tensor(2.)
    """
    radius, temperature = number("radius", radius, zero=True), number("temperature", temperature)
    if not isinstance(head, Tensor):
        raise TypeError(f"head must be the last layer's weight, such as `model[-1].weight`, got {type(head).__name__}.")
    logits, head = per_sample(logits), precise(head)
    if head.ndim != 2 or len(head) != logits.shape[1]:
        raise ValueError(f"head must have a row for each of {logits.shape[1]} logits, got shape {tuple(head.shape)}.")
    if labels.is_floating_point() or labels.numel() != len(logits):
        raise ValueError(
            f"Expected a class index for each of {len(logits)} samples, got {labels.dtype} of {tuple(labels.shape)}."
        )
    if len(head) == 1:
        logits, head = torch.cat([torch.zeros_like(logits), logits], 1), torch.cat([torch.zeros_like(head), head])
    index = labels.long().view(-1, 1)
    gaps = logits.gather(1, index) - logits
    shortfalls = (radius - gaps * _squared_distances(head, index[:, 0]).rsqrt()) / temperature
    # The true class's entry is set to 0, and its exp(0) is the 1 in the formula.
    return temperature * shortfalls.scatter(1, index, 0.0).logsumexp(1).mean()


def _squared_distances(head: Tensor, labels: Tensor) -> Tensor:
    """`||w_y - w_j||^2` for each sample and class, from inner products, which need no tensor of all the differences."""
    with without_autocast(head):
        rows = head - head.mean(0)  # changes no distance, and lessens the cancellation below
        lengths = rows.square().sum(1)
        sums = lengths[labels, None] + lengths
        rounding = sums.detach() * torch.finfo(head.dtype).eps + _SHORTEST_SQUARED
        return sums.addmm(rows[labels], rows.T, alpha=-2).clamp(min=rounding)
