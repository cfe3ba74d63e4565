"""The l1, l2 and l-infinity norm of one linear operator, exact or tracked as its weight moves."""

from .arguments import padding_by_axis, per_axis, zero_padding
from .clipping import clip_exactly_, clip_leading_, clip_whole_
from .convolution import Convolution
from .kernels import inner_product, sampled
from .lanczos import Estimate, converge, estimate_l2, fingerprint, noise, refine
from .operators import Dense, Diagonal, Gain, Operator, Size, VectorOperator, batch_norm_gain
from .order import NORMS, Order, as_order, order_label, order_name
from .polar import orthogonalize_, remove_stretch_
from .precision import at_least_single, rounded_up, widened, without_autocast
from .sound import SoundTracker
from .trackers import IterativeTracker, Tracker

__all__ = [
    "padding_by_axis",
    "per_axis",
    "zero_padding",
    "clip_exactly_",
    "clip_leading_",
    "clip_whole_",
    "Convolution",
    "inner_product",
    "sampled",
    "Estimate",
    "converge",
    "estimate_l2",
    "fingerprint",
    "noise",
    "refine",
    "Dense",
    "Diagonal",
    "Gain",
    "Operator",
    "Size",
    "VectorOperator",
    "batch_norm_gain",
    "NORMS",
    "Order",
    "as_order",
    "order_label",
    "order_name",
    "orthogonalize_",
    "remove_stretch_",
    "at_least_single",
    "rounded_up",
    "widened",
    "without_autocast",
    "SoundTracker",
    "IterativeTracker",
    "Tracker",
]
