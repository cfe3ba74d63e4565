"""Compare regularizers over strengths, noise levels and seeds: choose on validation data, report on test data."""

from lipreg.study.methods import (
    Method,
    batch_norm,
    default_methods,
    dropout,
    early_stopping,
    penalty,
    projection,
    spectral_normalization,
    unregularized,
    vary,
)
from lipreg.study.network import OwnNetwork
from lipreg.study.results import Results
from lipreg.study.study import Study
from lipreg.study.winner import StopAfter

__all__ = [
    "Method",
    "OwnNetwork",
    "Results",
    "StopAfter",
    "Study",
    "batch_norm",
    "default_methods",
    "dropout",
    "early_stopping",
    "penalty",
    "projection",
    "spectral_normalization",
    "unregularized",
    "vary",
]
