"""The l1, l2 and l-infinity norm of one linear operator, exact or tracked as its weight moves."""

from .arguments import padding_by_axis, per_axis, zero_padding
from .clipping import clip_exactly_, clip_leading_, clip_whole_
from .convolution import Convolution
from .kernels import inner_product, largest_entry
from .lanczos import Estimate, converge, estimate_l2, fingerprint, noise, refine
from .operators import Dense, Diagonal, Gain, Operator, Size, VectorOperator, batch_norm_gain
from .order import NORMS, Order, as_order, order_label, order_name
from .polar import orthogonalize_, remove_stretch_
from .precision import at_least_single, rounded_up, widened, without_autocast
from .sound import SoundTracker
from .trackers import IterativeTracker, Tracker

__all__ = [
    "NORMS",
    "Convolution",
    "Dense",
    "Diagonal",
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
    "clip_exactly_",
    "clip_leading_",
    "clip_whole_",
    "converge",
    "estimate_l2",
    "fingerprint",
    "inner_product",
    "largest_entry",
    "noise",
    "order_label",
    "order_name",
    "orthogonalize_",
    "padding_by_axis",
    "per_axis",
    "refine",
    "remove_stretch_",
    "rounded_up",
    "widened",
    "without_autocast",
    "zero_padding",
]
