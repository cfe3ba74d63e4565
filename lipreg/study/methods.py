"""The methods that a study compares, as plain data that can be stored and sent to a worker."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from lipreg.callbacks.projection import LipschitzProjection
from lipreg.callbacks.spectral_normalization import SpectralNormalization
from lipreg.norms import Order, as_order, order_label

PENALTIES = {"l2": "L2", "darc1": "DARC1", "lcnn": "LCNN", "jacobian": "Jacobian"}
CONSTRAINTS = {"projection": LipschitzProjection, "spectral_normalization": SpectralNormalization}


@dataclass(frozen=True)
class Candidate:
    """A method at one strength.

    Attributes:
        label: The strength, in words.
        strength: The strength's place on an axis, if it is a single number.
        model_args: Arguments of the model.
        constraint: The ``kind`` of callback and its arguments, with ``fraction`` in place of a relative ``bound``.
        early_stopping: Whether the weights of the best epoch count, in place of the last.
    """

    label: str = ""
    strength: float | None = None
    model_args: Mapping[str, Any] = field(default_factory=dict)
    constraint: Mapping[str, Any] = field(default_factory=dict)
    early_stopping: bool = False


@dataclass(frozen=True)
class Method:
    """A row of the results: a regularizer, and the strengths among which validation chooses.

    ``+`` applies two methods at once, at every pair of their strengths.

    Examples:
        >>> method = dropout(0.5) + projection("inf", bounds=[4, 8])
        >>> method.name, [candidate.label for candidate in method.candidates]
        ('Dropout + Projection l-inf', ['0.5 + 4', '0.5 + 8'])
    """

    name: str
    candidates: tuple[Candidate, ...]

    def __post_init__(self) -> None:
        labels = [candidate.label for candidate in self.candidates]
        if not labels or len(set(labels)) < len(labels):
            raise ValueError(f"{self.name} needs one or more strengths, all different, but got {labels}")

    def named(self, name: str) -> "Method":
        """The same method under another name."""
        return replace(self, name=name)

    def __add__(self, other: "Method") -> "Method":
        def combine(a: Candidate, b: Candidate) -> Candidate:
            if (a.constraint and b.constraint) or a.model_args.keys() & b.model_args.keys():
                raise ValueError(f"{self.name} and {other.name} cannot be combined: each would undo the other")
            varied = b if len(self.candidates) == 1 else a if len(other.candidates) == 1 else Candidate()
            return Candidate(
                label=" + ".join(filter(None, (a.label, b.label))),
                strength=varied.strength,
                model_args={**a.model_args, **b.model_args},
                constraint=a.constraint or b.constraint,
                early_stopping=a.early_stopping or b.early_stopping,
            )

        pairs = product(self.candidates, other.candidates)
        return Method(f"{self.name} + {other.name}", tuple(combine(*pair) for pair in pairs))


def unregularized() -> Method:
    """The model as it is, trained to the last epoch."""
    return Method("None", (Candidate(),))


def early_stopping() -> Method:
    """The weights of the epoch with the best validation score. It shares the unregularized run."""
    return Method("Early stopping", (Candidate(early_stopping=True),))


def batch_norm() -> Method:
    """BatchNorm on each hidden layer."""
    return Method("BatchNorm", (Candidate(model_args={"batch_norm": True}),))


def vary(name: str, argument: str, *values: Any) -> Method:
    """Any argument of the model, at each of these values."""
    return Method(name, tuple(_candidate(value, model_args={argument: value}) for value in map(_plain, values)))


def dropout(*rates: Any) -> Method:
    """Dropout at each of these rates."""
    return vary("Dropout", "dropout", *rates)


def penalty(name: str, *weights: float) -> Method:
    """The ``"l2"``, ``"darc1"``, ``"lcnn"`` or ``"jacobian"`` penalty at each of these weights."""
    if name not in PENALTIES:
        raise ValueError(f"unknown penalty {name!r}: choose from {', '.join(PENALTIES)}")
    return vary(PENALTIES[name], f"{name}_weight", *weights)


def projection(
    p: Order,
    *,
    fractions: Sequence[float | Mapping[str, float]] = (0.5, 0.75, 1.0),
    bounds: Sequence[float | Mapping[str, float]] | None = None,
    **options: Any,
) -> Method:
    """`LipschitzProjection` at several bounds.

    Args:
        p: The norm: 1, 2 or ``"inf"``.
        fractions: Each layer's bound, as a share of the norm that it reaches in the same run without the projection.
        bounds: Absolute bounds, in place of fractions. Either is a number or a mapping from selector to number.
        **options: Further arguments of the callback, such as ``method="clip"``.
    """
    p = as_order(p)
    key, values = ("fraction", fractions) if bounds is None else ("bound", bounds)
    if isinstance(values, Mapping | Real):
        raise TypeError(f"{key}s is a list of those to try: write {key}s=[{values!r}]")
    if bounds is None and options.get("relative"):
        raise ValueError("relative=True needs bounds: fractions are already relative, to the unconstrained run's norms")
    if bounds is None and options.get("network"):
        raise ValueError("network needs bounds: a fraction is a share of each layer's norm, not of the whole network's")
    shared = {"kind": "projection", "p": "inf" if p == math.inf else int(p), **options}
    return _constrained(f"Projection {order_label(p)}", [{**shared, key: _plain(value)} for value in values], key)


def spectral_normalization(*scales: float, **options: Any) -> Method:
    """`SpectralNormalization` at each of these scales (1 if none is given), with ``options`` such as ``conv``."""
    constraints = [{"kind": "spectral_normalization", "scale": _plain(scale), **options} for scale in scales or (1.0,)]
    return _constrained("Spectral norm", constraints, "scale")


def default_methods(bounds: Sequence[float] | None = None) -> dict[str, Method]:
    """What a study compares unless told otherwise, by the names that ``lipreg study --methods`` takes.

    Args:
        bounds: Absolute bounds for the projections and the clipping, in place of fractions.
    """
    return {
        "dropout": dropout(0.2, 0.5),
        "l2": penalty("l2", 1e-4, 1e-3, 1e-2),
        "darc1": penalty("darc1", 1e-2, 1e-1),
        "lcnn": penalty("lcnn", 1e-3, 1e-2),
        "jacobian": penalty("jacobian", 1e-2, 1e-1, 1.0),
        "spectral-norm": spectral_normalization(1.0, 2.0),
        **{f"projection-l{p}": projection(p, bounds=bounds) for p in (1, 2, "inf")},
        "clip-l2": projection(2, bounds=bounds, method="clip").named("Clipping l2"),
    }


def from_plain(methods: Sequence[Mapping[str, Any]]) -> list[Method]:
    """Undo ``dataclasses.asdict``."""
    return [Method(method["name"], tuple(Candidate(**each) for each in method["candidates"])) for method in methods]


def united(earlier: Sequence[Method], later: Sequence[Method]) -> list[Method]:
    """The methods of both, and for a name that is in both, the strengths of both.

    Raises:
        FileExistsError: One name and strength mean two things.
    """
    by_name: dict[str, dict[str, Candidate]] = {}
    for method in (*earlier, *later):
        for candidate in method.candidates:
            first = by_name.setdefault(method.name, {}).setdefault(candidate.label, candidate)
            if json.dumps(asdict(first)) != json.dumps(asdict(candidate)):
                name = f"{method.name} {candidate.label}".strip()
                raise FileExistsError(f"the folder holds other methods under the name {name!r}: rename with .named()")
    return [Method(name, tuple(candidates.values())) for name, candidates in by_name.items()]


def constraint_args(constraint: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a candidate's callback. A ``fraction`` is passed as ``bound``, for the caller to replace."""
    return {"bound" if key == "fraction" else key: value for key, value in constraint.items() if key != "kind"}


def build_constraint(constraint: Mapping[str, Any], **changes: Any) -> Any:
    """The callback that a candidate's ``constraint`` describes."""
    return CONSTRAINTS[constraint["kind"]](**constraint_args(constraint) | changes)


def _constrained(name: str, constraints: Sequence[Mapping[str, Any]], strength: str) -> Method:
    for constraint in constraints:
        build_constraint(constraint)  # refuses bad arguments now, not in every run
    unit = "x" if strength == "fraction" else ""
    return Method(name, tuple(_candidate(each[strength], unit, constraint=each) for each in constraints))


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _candidate(value: Any, unit: str = "", **settings: Any) -> Candidate:
    return Candidate(_in_words(value) + unit, value if isinstance(value, int | float) else None, **settings)


def _in_words(value: Any) -> str:
    if isinstance(value, Mapping):
        return " / ".join(f"{key} {_in_words(item)}" for key, item in value.items())
    return f"{value:g}" if isinstance(value, float) else str(value)
