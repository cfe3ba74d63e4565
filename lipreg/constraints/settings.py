"""The constraints' arguments, checked, and the bound that they give each layer."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Literal, SupportsFloat, get_args

from lipreg.layers import Layer, Selectors, as_selectors, match_layers
from lipreg.norms import Gain, Order, as_order

Bound = float | Mapping[str, float] | Mapping[type, float] | Mapping[str | type, float]
Method = Literal["rescale", "clip"]
ConvNorm = Literal["operator", "reshape"]

ITERATIONS = 2
"""Warm Lanczos steps after each update."""


class ProjectionSettings:
    """See `lipreg.LipschitzProjection`."""

    def __init__(self, bound: Bound, p: Order, layers: Selectors | None, method: Method, relative: bool) -> None:
        self.p = as_order(p)
        self.layers = None if layers is None else as_selectors(layers)
        self.method = _one_of("method", method, get_args(Method))
        self.relative = relative
        self.bound: float | dict[str, float]
        if isinstance(bound, Mapping):
            self.bound = {
                selector: _size(f"The bound for {selector!r}", value, zero=True)
                for selector, value in zip(as_selectors(bound), bound.values(), strict=True)
            }
        else:
            self.bound = _size("bound", bound)

    def choose(self, candidates: Sequence[Layer]) -> dict[Layer, float]:
        """The chosen layers and their bounds."""
        chosen = dict.fromkeys(candidates, math.nan)
        named: set[Layer] = set()  # BatchNorm layers that a selector asks for alone, and not as part of a block

        def narrow(bounds: Mapping[str, float]) -> dict[Layer, float]:
            first_match: dict[Layer, float] = {}
            for selector, matches in match_layers(list(chosen), bounds).items():
                if all(isinstance(layer.operator, Gain) for layer in matches):
                    named.update(matches)
                for layer in matches:
                    first_match.setdefault(layer, bounds[selector])
            return {layer: first_match[layer] for layer in chosen if layer in first_match}

        if self.layers is not None:
            chosen = narrow(dict.fromkeys(self.layers, math.nan))
        chosen = narrow(self.bound) if isinstance(self.bound, dict) else dict.fromkeys(chosen, self.bound)
        return {
            layer: bound
            for layer, bound in chosen.items()
            if bound < math.inf and not (self.relative and isinstance(layer.operator, Gain) and layer not in named)
        }


class SpectralSettings:
    """See `lipreg.SpectralNormalization`."""

    p = 2.0

    def __init__(self, scale: float, layers: Selectors | None, conv: ConvNorm, iterations: int) -> None:
        self.scale = _size("scale", scale)
        if self.scale == math.inf:
            raise ValueError("scale must be finite.")
        self.layers = None if layers is None else as_selectors(layers)
        self.conv = _one_of("conv", conv, get_args(ConvNorm))
        if not isinstance(iterations, Integral) or not 1 <= iterations <= 64:
            raise ValueError(f"iterations must be a whole number from 1 to 64, got {iterations!r}.")
        self.iterations: int = int(iterations)

    def choose(self, candidates: Sequence[Layer]) -> dict[Layer, float]:
        """The chosen layers and their norms."""
        layers = [layer for layer in candidates if not isinstance(layer.operator, Gain)]
        if self.layers is not None:
            selected = {layer for matches in match_layers(layers, self.layers).values() for layer in matches}
            layers = [layer for layer in layers if layer in selected]
        return dict.fromkeys(layers, self.scale)


def _size(name: str, value: object, zero: bool = False) -> float:
    """``zero`` admits what `layer_norms` gives for a layer that starts at zero."""
    if not isinstance(value, SupportsFloat) or isinstance(value, bool):
        raise TypeError(f"{name} must be a positive number, got {value!r}.")
    if not (float(value) > 0 or (zero and float(value) == 0)):
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)


def _one_of(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}.")
    return value
