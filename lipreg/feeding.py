"""How a batch becomes a call of a model, which of the call's arguments is the input, and which tensor is the output.

A batch or a result that could be read in two ways raises `TypeError`, since a guess could give a wrong number.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from lipreg.checks import abridged, one_of
from lipreg.internals.torch import tree_map_only

Model = Callable[..., Any]
KeyPath = tuple[int | str, ...]

_INPUTS = ("x", "input", "inputs", "input_ids", "inputs_embeds", "input_values", "input_features", "pixel_values")
_TIMES = ("t", "time", "times", "timestep", "timesteps", "sigma")
_TARGETS = ("labels", "label", "targets", "target", "y")
_OUTPUTS = ("logits", "last_hidden_state", "out")


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of one call of a model. One tensor among them is the input, and the others are held fixed.

    Attributes:
        path: Where the input is: its position in ``args`` or its key in ``kwargs``, then its key within that argument
            if the argument is a dict.
        chosen: The input's name, if `of` had several tensors to choose from.
    """

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    path: KeyPath = (0,)
    chosen: str = ""

    @classmethod
    def around(cls, model: Model, x: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Self:
        """The call in which ``x``, and then ``args``, fill the parameters that ``kwargs`` leaves open.

        So ``f(t, x)`` is reached with ``kwargs={"t": t}``. A mapping in place of ``x`` is read as by `read_batch`.
        """
        if isinstance(args, Tensor):
            raise TypeError("args is a tuple of further inputs, such as `args=(y,)`, got a tensor.")
        values, named, signature = [x, *args], dict(kwargs or {}), _Signature.of(model)
        if isinstance(x, Mapping):
            given, keywords = signature.bind(x, named)
            return cls.of(model, (*given, *args), keywords)
        position = 0
        for index, name in enumerate(signature.positional):
            if name in named and index < len(values):
                values.insert(index, named.pop(name))
                position += index == position
        return cls(tuple(values), named, (position,))

    @classmethod
    def of(cls, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any], input_name: str | None = None) -> Self:
        """The call ``model(*args, **kwargs)``.

        Its input is the tensor that ``input_name`` names, or else the only one with a usual name, such as ``x`` or
        ``input_ids``, or else the first that is no time, mask or scalar, provided that no later one is larger.
        """
        names = _Signature.of(model).positional
        arguments: list[tuple[int | str, str, Any]]
        arguments = [(index, names[index] if index < len(names) else str(index), v) for index, v in enumerate(args)]
        order = {name: index for index, name in enumerate(names)}
        arguments += [(name, name, kwargs[name]) for name in sorted(kwargs, key=lambda key: order.get(key, len(order)))]
        tensors: dict[str, tuple[KeyPath, Tensor]] = {}
        for key, name, value in arguments:
            if isinstance(value, Tensor):
                tensors[name] = (key,), value
            elif isinstance(value, Mapping):
                tensors |= {str(k): ((key, k), item) for k, item in value.items() if isinstance(item, Tensor)}
        if not tensors:
            kinds = abridged(type(value).__name__ for *_, value in arguments) or "nothing"
            raise TypeError(f"The model's input must be a tensor, but it would be called with {kinds}.")
        name = input_name or _input_among({name: tensor for name, (_, tensor) in tensors.items()})
        path, _ = tensors[one_of("input_name", name, tensors)]
        return cls(tuple(args), dict(kwargs), path, name if len(tensors) > 1 else "")

    @property
    def input(self) -> Tensor:
        """The tensor that varies."""
        value: Any = self.args if isinstance(self.path[0], int) else self.kwargs
        for key in self.path:
            value = value[key]
        return value

    def with_input(self, x: Tensor) -> Self:
        """The same call at another input."""
        if isinstance(self.path[0], int):
            return replace(self, args=_replaced(self.args, self.path, x))
        return replace(self, kwargs=_replaced(self.kwargs, self.path, x))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The call with the function applied to each of its tensors."""
        args, kwargs = _mapped(function, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def rows(self, index: slice | Tensor) -> Self:
        """The call on some of the samples. Tensors whose first axis differs from the input's are shared by all."""
        batch = self.input.shape[:1]
        return self.map(lambda tensor: tensor[index] if tensor.shape[:1] == batch else tensor)

    def run(self, model: Model) -> Any:
        """What the model returns. `output_of` finds the tensor in it."""
        return model(*self.args, **self.kwargs)


Example = tuple[Call, Tensor | None]  # the call on one batch, and the batch's targets


def read_batch(model: Model, batch: Any, input_name: str | None = None) -> Example:
    """The call that a batch stands for, and its targets if it has any.

    A batch is a tensor; a mapping of keyword arguments, perhaps with ``labels``; or a sequence of the arguments that
    the model requires and then the targets. In a sequence the arguments may come together, as a tuple or a mapping.

    Examples:
        >>> import torch
        >>> x, y = torch.ones(5, 3), torch.zeros(5)
        >>> call, targets = read_batch(nn.Linear(3, 2), {"image": x, "label": y})
        >>> call.input is x, targets is y
        (True, True)
    """
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Call):
        return batch[0], _targets(batch[1:])
    args, kwargs, targets = _split(_Signature.of(model), batch)
    return Call.of(model, args, kwargs, input_name), targets


def targets_of(model: Model, batch: Any) -> Tensor | None:
    """The targets that `read_batch` finds, for a caller that knows the call by other means."""
    signature = _Signature.of(model)
    return signature.targets_in(batch) if isinstance(batch, Mapping) else _split(signature, batch)[2]


def _split(signature: "_Signature", batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Tensor | None]:
    """A batch's positional arguments, keyword arguments and targets."""
    first, *rest = batch if isinstance(batch, tuple | list) and batch else [batch]
    if isinstance(first, Mapping):
        return *signature.bind(first, {}), _targets(rest) if rest else signature.targets_in(first)
    if isinstance(first, tuple | list):
        return tuple(first), {}, _targets(rest)
    count = max(1, len(signature.required))
    args, rest = (first, *rest[: count - 1]), rest[count - 1 :]
    if len(args) < count:
        raise TypeError(f"The model needs {abridged(signature.required)}, but the batch has too few items.")
    optional = [name for name in signature.optional if name not in _TARGETS]
    masked = rest and any("mask" in name for name in optional) and _is_mask(rest[0])
    if masked or (optional and len(rest) > 1):
        raise TypeError(
            f"Item {count} of the batch could be the targets, or an argument such as `{optional[0]}`. "
            "Give the arguments together, as `((x, mask), targets)`, or by name in a dict."
        )
    return args, {}, _targets(rest)


def output_of(result: Any) -> Tensor:
    """The tensor that counts in what a model returned: ``logits``, or else the only one that has a batch axis."""
    if isinstance(result, Tensor):
        return result
    for name in _OUTPUTS:
        value = result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
        if isinstance(value, Tensor):
            return value
    items = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple | list) else ()
    tensors = [item for item in items if isinstance(item, Tensor) and item.ndim]  # a scalar is a loss
    if len(tensors) != 1:
        raise TypeError(
            f"The model returned a {type(result).__name__} with {len(tensors)} tensors that could be its output. "
            "Return one tensor from `forward`, with the batch on its first axis, or name it `logits`."
        )
    return tensors[0]


class NoJacobianError(TypeError):
    """The outputs have no derivative for the input: it holds integers that reach no embedding, or is detached."""


@contextmanager
def differentiable(model: Model, call: Call) -> Iterator[tuple[Call, list[Tensor]]]:
    """Yield the call to run inside the block, with gradients on, and the tensors at which its Jacobian is taken.

    These are the input or, for tokens, what each embedding makes of them: the list fills as the model runs.
    Embeddings of anything else, such as positions, are held fixed. The model gets copies, so it may work in place.

    Raises:
        NoJacobianError: At the end of the block, if the list is still empty.
    """
    points: list[Tensor] = []

    def watch(tensor: Tensor) -> Tensor:
        points.append(tensor if tensor.requires_grad else tensor.detach().requires_grad_())
        return points[-1].clone()

    def on_embedding(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor | None:
        indices = args[0] if args else next(iter(kwargs.values()))
        # The input's embedding gets a view of `x`, or a copy of it, as after `x.long()`.
        is_view = indices.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
        is_copy = not points and indices.shape == x.shape and module is _token_embedding(model, embeddings)
        return watch(output) if is_view or is_copy else None

    call = call.map(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)  # autograd cannot save those
    x = watch(call.input) if call.input.is_floating_point() else call.input.clone()
    modules = model.modules() if isinstance(model, nn.Module) and not points else ()
    embeddings = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    with ExitStack() as hooks:
        for module in embeddings:
            hooks.enter_context(module.register_forward_hook(on_embedding, with_kwargs=True))
        yield call.with_input(x), points
    if not points:
        raise NoJacobianError(
            f"Inputs of type {x.dtype} have no Jacobian, unless they go to an `nn.Embedding`. "
            "Pass a floating-point tensor: for tokens, their embeddings."
        )


@dataclass(frozen=True)
class _Signature:
    """The parameters of a model's ``forward``. The ``optional`` ones default to ``None``, so may take a tensor."""

    names: list[str]
    positional: list[str]
    required: list[str]
    optional: list[str]
    takes_any_keyword: bool

    @classmethod
    def of(cls, model: Model) -> "_Signature":
        try:
            parameters = list(inspect.signature(getattr(model, "forward", model)).parameters.values())
        except ValueError:  # TorchScript and built-in functions have none
            parameters = []
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        if not named and isinstance(model, nn.Module):
            children = [child for child in model.children() if next(child.parameters(), None) is not None]
            if len(children) == 1:  # a wrapper that passes its arguments on, as those of DDP and torch.compile do
                return cls.of(children[0])
        return cls(
            [each.name for each in named],
            [each.name for each in named if each.kind != each.KEYWORD_ONLY],
            [each.name for each in named if each.default is each.empty],
            [each.name for each in named if each.default is None],
            not named or any(each.kind == each.VAR_KEYWORD for each in parameters),
        )

    def targets_in(self, batch: Mapping[str, Any]) -> Tensor | None:
        """The entry with a target's name, unless the model requires it: then it is an input, such as a condition."""
        return _targets([batch[key] for key in _TARGETS if key in batch and key not in self.required])

    def bind(self, batch: Mapping[str, Any], fixed: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments in a mapping. Its targets are left out, so that the model computes no loss."""
        given = {key: value for key, value in batch.items() if key not in _TARGETS or key in self.required}
        kwargs = {key: value for key, value in given.items() if key in self.names} | fixed
        missing = [name for name in self.required if name not in kwargs]
        others = [key for key, value in given.items() if key not in kwargs and isinstance(value, Tensor)]
        if not missing and self.takes_any_keyword:
            return (), {key: given[key] for key in others} | kwargs
        if not missing and not (others and set(self.optional) - {*kwargs, *_TARGETS}):
            return (), kwargs
        if len(missing) == 1 and missing == self.positional[:1]:
            # No key names the model's one input. It gets the batch's only other tensor, or else the whole mapping.
            return (given[others[0]] if len(others) == 1 and missing != ["batch"] else batch,), kwargs
        raise TypeError(f"The batch has {abridged(map(str, batch))}, but the model takes {abridged(self.names)}.")


def _input_among(tensors: dict[str, Tensor]) -> str:
    if len(usual := [name for name in tensors if name in _INPUTS]) == 1:
        return usual[0]
    fixed = {name for name, tensor in tensors.items() if name in _TIMES or "mask" in name or tensor.ndim == 0}
    first, *others = usual or [name for name in tensors if name not in fixed] or tensors
    if usual or any(tensors[name].numel() > tensors[first].numel() for name in others):
        raise TypeError(f"Any of {abridged([first, *others])} could be the model's input. Choose with `input_name=`.")
    return first


def _token_embedding(model: Model, embeddings: Sequence[nn.Module]) -> nn.Module | None:
    """The model's only embedding, or the one that a Hugging Face model within it declares."""
    for module in model.modules() if isinstance(model, nn.Module) and len(embeddings) > 1 else ():
        with suppress(AttributeError, NotImplementedError):
            return module.get_input_embeddings()  # type: ignore[operator]
    return embeddings[0] if len(embeddings) == 1 else None


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and bool(((value == 0) | (value == 1)).all())


def _targets(items: Sequence[Any]) -> Tensor | None:
    return items[0] if items and isinstance(items[0], Tensor) else None


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Unlike torch's pytrees, this also looks into mappings of other classes than dict."""

    def convert(leaf: Tensor | Mapping[Any, Any]) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        return _updated(leaf, {key: _mapped(function, item) for key, item in leaf.items()})

    return tree_map_only((Tensor, Mapping), convert, value)  # type: ignore[arg-type]


def _replaced(container: Any, path: KeyPath, value: Tensor) -> Any:
    key: Any = path[0]
    item = _replaced(container[key], path[1:], value) if path[1:] else value
    if isinstance(container, Mapping):
        return _updated(container, {key: item})
    return (*container[:key], item, *container[key + 1 :])


def _updated(mapping: Mapping[Any, Any], items: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A changed copy of the same class, as a model may read a ``BatchEncoding`` by attribute."""
    result = copy.copy(mapping) if isinstance(mapping, MutableMapping) else dict(mapping)
    for key, item in items.items():
        result[key] = item
    return result
