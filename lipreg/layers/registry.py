"""Which parameters of each module class are linear operators. A new layer type needs one function here."""

from collections.abc import Iterator
from functools import singledispatch
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

from lipreg.checks import whole_number
from lipreg.internals.torch import AnyBatchNorm, AnyConvolution, recurrent_parameter_names
from lipreg.norms import Convolution, Dense, Diagonal, Gain, Operator

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

_registered: WeakKeyDictionary[type, dict[str, int]] = WeakKeyDictionary()  # each parameter's output axis


class Weight(NamedTuple):
    """One weight of a module, with the fields of `Layer`. ``suffix`` is added to the module's name."""

    operator: Operator
    attribute: str = "weight"
    suffix: str = ""
    third: int | None = None
    optional: bool = False


def register_layer(cls: ModuleClass, *, weight: str = "weight", output_axis: int = 0) -> ModuleClass:
    """Declare that a module class, and its subclasses, apply a parameter as a matrix.

    Norms, constraints and the monitor then treat it as a dense layer. Call this once for each matrix of the class.

    Args:
        cls: The module class. It is returned, so the function also serves as a decorator.
        weight: The parameter's name. A layer's name ends with it, unless it is ``"weight"``.
        output_axis: The parameter's axis that counts the outputs: 0 for ``x @ W.T``, and 1 for ``x @ W``.

    Examples:
        >>> import torch
        >>> from lipreg import layer_norms
        >>> class Projector(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.matrix = nn.Parameter(torch.ones(3, 2))
        ...     def forward(self, x):
        ...         return x @ self.matrix
        >>> _ = register_layer(Projector, weight="matrix", output_axis=1)
        >>> layer_norms(Projector(), "inf")
        {'matrix': 3.0}
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register_layer takes a subclass of nn.Module, got {cls!r}.")
    if not isinstance(weight, str):
        raise TypeError(f"weight is a parameter's name, such as 'weight', got a {type(weight).__name__}.")
    _registered.setdefault(cls, {})[weight] = whole_number("output_axis", output_axis, -8, 7)
    return cls


def registrations() -> list[tuple[type, str, int]]:
    """Each class, weight and output axis that has been registered, to repeat in another process."""
    return [(cls, weight, axis) for cls, axes in _registered.items() for weight, axis in axes.items()]


def weights_of(module: nn.Module) -> list[Weight]:
    """The module's own weights that act as linear operators. A registration overrides a built-in entry."""
    axes = {name: axis for cls in type(module).__mro__[::-1] for name, axis in _registered.get(cls, {}).items()}
    known = [each for each in _built_in(module) if each.attribute not in axes]
    for name, axis in axes.items():
        if (matrix := getattr(module, name, ...)) is None:  # declared, but switched off in this instance
            continue
        if not max(2, axis + 1, -axis) <= getattr(matrix, "ndim", 0):
            raise ValueError(
                f"{type(module).__name__} is registered with weight={name!r} and output_axis={axis}, but it has no "
                "such parameter with two or more axes, and that axis among them."
            )
        known.append(Weight(Dense(axis % matrix.ndim), name, suffix="" if name == "weight" else name))  # type: ignore[union-attr]
    return known


def is_hugging_face_dense(module: nn.Module) -> bool:
    """Whether this is the ``Conv1D`` of transformers, which despite its name computes ``x @ weight + bias``."""
    return any(cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.") for cls in type(module).__mro__)


@singledispatch
def _built_in(module: nn.Module) -> Iterator[Weight]:
    if is_hugging_face_dense(module):
        yield Weight(Dense(output_axis=1))


@_built_in.register
def _dense(module: nn.Linear) -> Iterator[Weight]:
    yield Weight(Dense())


@_built_in.register
def _convolution(module: AnyConvolution) -> Iterator[Weight]:
    yield Weight(Convolution.of(module))


@_built_in.register
def _embedding(module: nn.Embedding) -> Iterator[Weight]:
    yield Weight(Dense(output_axis=1), optional=True)  # a matrix that is applied to one-hot vectors


@_built_in.register
def _batch_norm(module: AnyBatchNorm) -> Iterator[Weight]:
    if module.running_var is not None:
        yield Weight(Gain(module))


@_built_in.register
def _gain(module: nn.LayerNorm | nn.RMSNorm | nn.GroupNorm) -> Iterator[Weight]:
    if module.weight is not None:
        yield Weight(Diagonal(), optional=True)


@_built_in.register
def _recurrent(module: nn.RNNBase | nn.RNNCellBase) -> Iterator[Weight]:
    for name in recurrent_parameter_names(module):
        if name.startswith("weight"):
            yield Weight(Dense(), name, suffix=name)


@_built_in.register
def _attention(module: nn.MultiheadAttention) -> Iterator[Weight]:
    for third, role in enumerate("qkv"):
        if module.kdim == module.vdim == module.embed_dim:
            yield Weight(Dense(), "in_proj_weight", f"{role}_proj", third)
        else:
            yield Weight(Dense(), f"{role}_proj_weight", f"{role}_proj")
