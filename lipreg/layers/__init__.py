"""Which weights a model has and how each acts: the registry of layer types, selectors, ties, shards and input sizes."""

from .measure import layer_norms, operator_norm
from .registry import Layer, find_layers, named_modules
from .selectors import Selector, Selectors, as_selectors, match_layers
from .sharding import gathered, is_sharded, updating
from .sizes import InputSizes, Size, evaluating, largest, run_example, sized_operators
from .subclasses import transformed_weight

__all__ = [
    "InputSizes",
    "Layer",
    "Selector",
    "Selectors",
    "Size",
    "as_selectors",
    "evaluating",
    "find_layers",
    "gathered",
    "is_sharded",
    "largest",
    "layer_norms",
    "match_layers",
    "named_modules",
    "operator_norm",
    "run_example",
    "sized_operators",
    "transformed_weight",
    "updating",
]
