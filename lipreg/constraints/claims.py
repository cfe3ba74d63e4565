"""A weight may be under one constraint at a time: two would each break the other."""

import gc
from weakref import WeakKeyDictionary

from lipreg.layers import Layer

_claims: WeakKeyDictionary[object, set[tuple[int, int | None]]] = WeakKeyDictionary()


def claim(layer: Layer, constraint: object) -> None:
    """Reserve the layer's weight. The constraint keeps the parameter alive, and so its id valid."""
    weight = (id(layer.parameter), layer.third)

    def is_taken() -> bool:
        return any(weight in weights for other, weights in _claims.items() if other is not constraint)

    if is_taken():
        gc.collect()  # the other constraint may have been dropped, together with its optimizer
    if is_taken():
        raise ValueError(
            f"The layer {layer.name!r} is under two constraints at once, and each would break the other. "
            "Give them different `layers`, or remove the first."
        )
    _claims.setdefault(constraint, set()).add(weight)


def release(constraint: object) -> None:
    _claims.pop(constraint, None)
