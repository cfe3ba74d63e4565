"""The l1, l2 and l-infinity norm of one linear operator, exact or tracked as its weight moves."""

from .arguments import padding_by_axis, per_axis, zero_padding
from .blocks import BlockTracker
from .convolution import Convolution
from .divergence import DivergenceWatch
from .kernels import fingerprint, inner_product, sampled
from .lanczos import Estimate, converge, estimate_l2, refine
from .operators import Dense, Diagonal, Gain, Operator, Size, VectorOperator, batch_norm_gain
from .order import NORMS, Order, as_order, order_label, order_name
from .polar import orthogonalize_, remove_stretch_
from .precision import at_least_single, restored, rounded_up, widened, without_autocast
from .sound import SoundTracker
from .trackers import IterativeTracker, Tracker

__all__ = [
    "NORMS",
    "BlockTracker",
    "Convolution",
    "Dense",
    "Diagonal",
    "DivergenceWatch",
    "Estimate",
    "Gain",
    "IterativeTracker",
    "Operator",
    "Order",
    "Size",
    "SoundTracker",
    "Tracker",
    "VectorOperator",
    "as_order",
    "at_least_single",
    "batch_norm_gain",
    "converge",
    "estimate_l2",
    "fingerprint",
    "inner_product",
    "order_label",
    "order_name",
    "orthogonalize_",
    "padding_by_axis",
    "per_axis",
    "refine",
    "remove_stretch_",
    "restored",
    "rounded_up",
    "sampled",
    "widened",
    "without_autocast",
    "zero_padding",
]
