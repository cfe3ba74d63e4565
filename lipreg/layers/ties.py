"""Weights that are tied: one parameter under several names, or several parameters in the same memory."""

import gc
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from lipreg.norms import Dense

from .layer import Layer
from .sharding import is_sharded, local_part


def storage_of(tensor: Tensor) -> Hashable:
    """A key that tensors have in common if they lie in one block of memory."""
    return tensor.device, local_part(tensor).untyped_storage().data_ptr()


class Footprints:
    """The address ranges of some layers' weights, to find those that overlap."""

    def __init__(self, layers: Iterable[Layer] = ()) -> None:
        self._spans: dict[Hashable, list[tuple[range, Layer]]] = defaultdict(list)
        for layer in layers:
            self.add(layer)

    def add(self, layer: Layer) -> None:
        block, span = _footprint(layer)
        self._spans[block].append((span, layer))

    def tied_to(self, layer: Layer) -> list[Layer]:
        """Those of the layers whose weights overlap this one's."""
        block, span = _footprint(layer)
        return [
            other for taken, other in self._spans.get(block, ()) if span.start < taken.stop and taken.start < span.stop
        ]


def _footprint(layer: Layer) -> tuple[Hashable, range]:
    parameter = layer.parameter
    if parameter is None or nn.parameter.is_lazy(parameter) or is_sharded(parameter) or parameter.is_meta:
        thirds = range(3) if layer.third is None else range(layer.third, layer.third + 1)
        return id(layer if parameter is None else parameter), thirds
    weight = layer.part(parameter.detach())
    last = sum((length - 1) * stride for length, stride in zip(weight.shape, weight.stride(), strict=True))
    return storage_of(weight), range(weight.data_ptr(), weight.data_ptr() + (last + 1) * weight.itemsize)


def once_each(scales: Mapping[Layer, float]) -> dict[Layer, float]:
    """One layer for each tied weight, since a weight can be normalized only once.

    Raises:
        ValueError: If tied layers have different norms or scales. A matrix and its transpose have the same norm.
    """
    chosen, taken = {}, Footprints()
    for layer, scale in scales.items():
        other = next(iter(taken.tied_to(layer)), None)
        if other is None:
            chosen[layer] = scale
            taken.add(layer)
        elif other.parameter is not layer.parameter:
            raise ValueError(
                f"{other.name!r} and {layer.name!r} are two parameters in the same memory, which would be normalized "
                "twice. Tie them as one parameter, or use a projection with p=2."
            )
        elif {layer.operator, other.operator} != {Dense(0), Dense(1)} or scale != scales[other]:
            raise ValueError(
                f"{other.name!r} and {layer.name!r} apply one weight in different ways, so it has two norms. "
                "Select one of them with `layers`, or use a projection with p=2."
            )
    return chosen


_claims: WeakKeyDictionary[object, list[Layer]] = WeakKeyDictionary()


def claim(layers: list[Layer], owner: object) -> None:
    """Reserve the layers' weights for one constraint, until it is released or dropped."""

    def taken() -> Layer | None:
        others = Footprints(layer for other, held in _claims.items() if other is not owner for layer in held)
        return next(filter(others.tied_to, layers), None)

    if taken():
        gc.collect()  # the other constraint may have been dropped, together with its optimizer
    if layer := taken():
        raise ValueError(
            f"The layer {layer.name!r} is under two constraints at once, and each would break the other. "
            "Give them different `layers`, or remove the first."
        )
    _claims.setdefault(owner, []).extend(layers)


def release(owner: object) -> None:
    _claims.pop(owner, None)
