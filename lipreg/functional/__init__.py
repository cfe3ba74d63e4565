"""Penalties and complexity measures as functions, for any training loop."""

from lipreg.functional.jacobian import jacobian_forward, jacobian_penalty
from lipreg.functional.penalties import darc1_penalty, l2_penalty, lcnn_penalty, penalized_weights

__all__ = [
    "darc1_penalty",
    "jacobian_forward",
    "jacobian_penalty",
    "l2_penalty",
    "lcnn_penalty",
    "penalized_weights",
]
