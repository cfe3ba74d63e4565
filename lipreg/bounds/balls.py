"""The geometry of the l1, l2 and l-infinity balls. Vectors are the rows of a matrix."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import one_hot

DUAL = {1.0: math.inf, 2.0: 2.0, math.inf: 1.0}


def lengths(rows: Tensor, p: float) -> Tensor:
    """Each row's norm, as a column. The rows are scaled first, as their squares could overflow or underflow."""
    unit = rows.abs().amax(1, keepdim=True)
    return unit * vector_norm((rows / unit).nan_to_num(), p, dim=1, keepdim=True)


def steepest(gradients: Tensor, p: float) -> Tensor:
    """For each row, the vector of p-norm 1 whose inner product with it is largest."""
    if p == math.inf:
        return gradients.sign()
    if p == 2:
        return (gradients / lengths(gradients, 2)).nan_to_num()
    return gradients.sign() * one_hot(gradients.abs().argmax(1), gradients.shape[1])


def projected(rows: Tensor, radii: Tensor, p: float) -> Tensor:
    """For each row, the nearest point of the ball whose radius is in the column `radii`."""
    if p == math.inf:
        return rows.clamp(-radii, radii)
    if p == 2:
        return rows * (radii / lengths(rows, 2)).nan_to_num().clamp(max=1)
    # Soft thresholding. The threshold is the maximum, over k, of (sum of the k largest entries - radius) / k.
    sums = rows.abs().sort(1, descending=True).values.cumsum(1)
    shrink = ((sums - radii) / torch.arange(1, rows.shape[1] + 1, device=rows.device)).amax(1, keepdim=True)
    return rows.sign() * (rows.abs() - shrink.clamp(min=0)).clamp(min=0)
