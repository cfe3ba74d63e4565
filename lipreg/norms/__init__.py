"""A layer seen as a linear operator: which weights, which axes, and its l1, l2 and l-infinity norm."""

from .arguments import padding_by_axis, per_axis, zero_padding
from .convolution import Convolution
from .inputs import InputSizes, Size, evaluating, largest, run_example, sized_operators
from .kernels import inner_product
from .lanczos import Estimate, converge, refine
from .layers import Layer, find_layers, named_modules
from .measure import layer_norms, operator_norm
from .operators import Dense, Gain, Operator, VectorOperator, batch_norm_gain
from .order import Order, as_order, order_name
from .precision import at_least_single, widened, without_autocast
from .selectors import Selector, Selectors, abridged, as_selectors, match_layers
from .sharding import gathered, is_sharded, updating
from .subclasses import transformed_weight

__all__ = [
    "Convolution",
    "Dense",
    "Estimate",
    "Gain",
    "InputSizes",
    "Layer",
    "Operator",
    "Order",
    "Selector",
    "Selectors",
    "Size",
    "VectorOperator",
    "abridged",
    "as_order",
    "as_selectors",
    "at_least_single",
    "batch_norm_gain",
    "converge",
    "evaluating",
    "find_layers",
    "gathered",
    "inner_product",
    "is_sharded",
    "largest",
    "layer_norms",
    "match_layers",
    "named_modules",
    "operator_norm",
    "order_name",
    "padding_by_axis",
    "per_axis",
    "refine",
    "run_example",
    "sized_operators",
    "transformed_weight",
    "updating",
    "widened",
    "without_autocast",
    "zero_padding",
]
