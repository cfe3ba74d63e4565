"""The l1, l2 and l-infinity norm of one linear operator, exact or tracked as its weight moves."""

from .arguments import padding_by_axis, per_axis, zero_padding
from .convolution import Convolution
from .kernels import inner_product
from .lanczos import Estimate, converge, refine
from .operators import Dense, Gain, Operator, VectorOperator, batch_norm_gain
from .order import NORMS, Order, as_order, order_label, order_name
from .precision import at_least_single, rounded_up, widened, without_autocast

__all__ = [
    "NORMS",
    "Convolution",
    "Dense",
    "Estimate",
    "Gain",
    "Operator",
    "Order",
    "VectorOperator",
    "as_order",
    "at_least_single",
    "batch_norm_gain",
    "converge",
    "inner_product",
    "order_label",
    "order_name",
    "padding_by_axis",
    "per_axis",
    "refine",
    "rounded_up",
    "widened",
    "without_autocast",
    "zero_padding",
]
