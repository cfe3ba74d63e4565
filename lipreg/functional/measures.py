"""Complexity measures from Table 2 and Eq. 19 of Sharma et al.

`A_i` is layer `i`, `h_i` its width and `gamma` a margin. Products over layers overflow, so they are returned as
logarithms. A measure that divides by `gamma` is infinite unless `gamma` is positive.
"""

import math

import torch
from torch import Tensor

from lipreg.functional._tensors import per_sample
from lipreg.functional.weights import WeightNorms, euclidean_norm
from lipreg.norms import Order, order_name


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Each sample's signed margin, `z_y - max_{k != y} z_k`, which is negative where it is misclassified.

    Args:
        logits: Of shape `(m, classes)`. A single output is read as the logit of class 1 against class 0.
        labels: The `m` class indices.

    Examples:
        >>> margins(torch.tensor([[3.0, 1.0], [2.0, 1.5]]), torch.tensor([0, 1]))
        tensor([ 2.0000, -0.5000])
    """
    logits = per_sample(logits)
    if labels.numel() != len(logits):
        raise ValueError(f"Expected one label for each of {len(logits)} samples, got shape {tuple(labels.shape)}.")
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    index = labels.long().view(-1, 1)
    return logits.gather(1, index)[:, 0] - logits.scatter(1, index, -math.inf).amax(1)


def margin(signed_margins: Tensor, quantile: float = 0.1) -> Tensor:
    """A low quantile of the `margins`: unlike their minimum, it does not depend on one sample alone."""
    return signed_margins.quantile(quantile)


def positive_margin(signed_margins: Tensor, quantile: float = 0.1) -> Tensor:
    """The `margin` of the correctly classified samples, or 0 if there is none.

    It serves as `gamma` on noisy data too, where the signed margin stays negative.
    """
    return signed_margins.where(signed_margins > 0, math.nan).nanquantile(quantile).nan_to_num()


def stable_rank(norms: WeightNorms) -> Tensor:
    """`sum_i (||A_i||_F^2 / ||A_i||_2^2)`, an effective count of the directions that the layers use."""
    return _over_l2(norms.frobenius, norms).sum()


def log10_product(norms: WeightNorms, p: Order) -> Tensor:
    """`prod_i ||A_i||_p`. For a plain chain of layers and ReLUs, this product bounds the Lipschitz constant."""
    return getattr(norms, order_name(p)).log10().sum()


def log10_vc(parameters: int) -> float:
    """Row 1, Sontag's VC dimension for `rho` parameters: `rho ln rho`."""
    return math.log10(parameters * math.log(parameters)) if parameters > 1 else -math.inf


def log10_l1_inf(norms: WeightNorms, gamma: Tensor | float) -> Tensor:
    """Row 2, after Bartlett and Mendelson: `prod_i ||A_i||_{1,inf} / gamma^2`."""
    return _over_margin(log10_product(norms, "inf"), gamma)


def log10_frobenius(norms: WeightNorms, gamma: Tensor | float) -> Tensor:
    """Row 3, after Neyshabur et al.: `prod_i ||A_i||_F^2 / gamma^2`."""
    return _over_margin(2 * norms.frobenius.log10().sum(), gamma)


def log10_spectral_l1_2(norms: WeightNorms, gamma: Tensor | float) -> Tensor:
    """Row 4, after Bartlett et al.: `prod_i ||A_i||_2^2 * sum_i (||A_i||_{1,2}^2 / ||A_i||_2^2) / gamma^2`."""
    return _over_margin(2 * log10_product(norms, 2) + _over_l2(norms.l1_2, norms).sum().log10(), gamma)


def log10_spectral_frobenius(norms: WeightNorms, gamma: Tensor | float) -> Tensor:
    """Row 5, after Neyshabur et al.: `prod_i ||A_i||_2^2 * sum_i (h_i ||A_i||_F^2 / ||A_i||_2^2) / gamma^2`."""
    ranks = norms.width * _over_l2(norms.frobenius, norms)
    return _over_margin(2 * log10_product(norms, 2) + ranks.sum().log10(), gamma)


def log10_normalized(norms: WeightNorms, gamma: Tensor | float) -> Tensor:
    """Eq. 19, which is row 5 for spectrally normalized layers: `sum_i h_i ||A_i||_F^2 / gamma^2`."""
    return _over_margin(2 * euclidean_norm(norms.width.sqrt() * norms.frobenius).log10(), gamma)


def _over_l2(values: Tensor, norms: WeightNorms) -> Tensor:
    """The squared ratio to each layer's l2 norm; 0 for a layer of zeros."""
    return torch.where(norms.l2 == 0, 0, values / norms.l2).square()


def _over_margin(logarithm: Tensor, gamma: Tensor | float) -> Tensor:
    gamma = torch.as_tensor(gamma, dtype=logarithm.dtype, device=logarithm.device)
    return torch.where(gamma <= 0, math.inf, logarithm - 2 * gamma.log10())
