"""Penalties and complexity measures as functions, for any training loop."""

from lipreg.functional.jacobian import gradient_penalty, jacobian_forward, jacobian_penalty
from lipreg.functional.losses import margin_loss
from lipreg.functional.measures import (
    log10_frobenius,
    log10_l1_inf,
    log10_normalized,
    log10_product,
    log10_spectral_frobenius,
    log10_spectral_l1_2,
    log10_vc,
    margin,
    margins,
    positive_margin,
    stable_rank,
)
from lipreg.functional.penalties import darc1_penalty, l2_penalty, lcnn_penalty, penalized_weights
from lipreg.functional.summary import Complexity, complexity
from lipreg.functional.weights import WeightNorms, weight_norms

__all__ = [
    "Complexity",
    "WeightNorms",
    "complexity",
    "darc1_penalty",
    "gradient_penalty",
    "jacobian_forward",
    "jacobian_penalty",
    "l2_penalty",
    "lcnn_penalty",
    "log10_frobenius",
    "log10_l1_inf",
    "log10_normalized",
    "log10_product",
    "log10_spectral_frobenius",
    "log10_spectral_l1_2",
    "log10_vc",
    "margin",
    "margin_loss",
    "margins",
    "penalized_weights",
    "positive_margin",
    "stable_rank",
    "weight_norms",
]
