"""Which weights a model has and how each acts: the registry of layer types, selectors, ties, shards and input sizes."""

from .coverage import left_out, tied_outsiders
from .finding import all_layers, choose_layers, find_layers, named_modules
from .gradients import GradientHook
from .hooks import LocalHook
from .layer import Layer
from .measure import layer_norms, operator_norm
from .registry import register_layer, registrations
from .replicas import Replicas
from .selectors import Selector, Selectors, as_selectors
from .sharding import gathered, is_sharded, local_part, updating
from .sizes import InputSizes, evaluating, run_example, sized_operators
from .ties import Footprints, claim, once_each, release, storage_of

__all__ = [
    "Footprints",
    "GradientHook",
    "InputSizes",
    "Layer",
    "LocalHook",
    "Replicas",
    "Selector",
    "Selectors",
    "all_layers",
    "as_selectors",
    "choose_layers",
    "claim",
    "evaluating",
    "find_layers",
    "gathered",
    "is_sharded",
    "layer_norms",
    "left_out",
    "local_part",
    "named_modules",
    "once_each",
    "operator_norm",
    "register_layer",
    "registrations",
    "release",
    "run_example",
    "sized_operators",
    "storage_of",
    "tied_outsiders",
    "updating",
]
