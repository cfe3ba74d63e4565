"""Learn how to feed a model from the way that the user's own step calls it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lipreg.feeding import Call, Example, Path, targets_of
from lipreg.internals.torch import tree_leaves

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class FirstStep:
    """Watches the model's calls from now until `end`, and changes none of them.

    Attributes:
        batch: A copy of the step's batch, which the step itself may change in place.
    """

    def __init__(self, model: nn.Module, batch: Any, input_name: str | None) -> None:
        self.batch = _copied(batch)
        self._model, self._input_name = model, input_name
        self._original = batch  # kept alive, so that no other tensor takes the identity of one of its own
        self._paths = {id(tensor): path for path, tensor in _tensors(batch)}
        self._first: Arguments | None = None
        self._from_batch: Arguments | None = None  # the first call that took all of its tensors from the batch
        self._hook = ExitStack()
        self._has_ended = False
        with suppress(RuntimeError):  # TorchScript takes no hooks
            self._hook.enter_context(model.register_forward_pre_hook(self._record, with_kwargs=True))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model takes the hook along, and there it does nothing. `LocalHook` cannot be compiled."""
        return {"_has_ended": True}

    def end(self) -> None:
        """Stop watching. A hook that saw no call stays: a compiled graph may hold it, and would be compiled anew."""
        self._has_ended = True
        if self.calls_the_model:
            self.remove_hook()

    def remove_hook(self) -> None:
        """Take the hook off the model."""
        self._hook.close()

    @property
    def calls_the_model(self) -> bool:
        """Whether `first_call` has one to give."""
        return self._first is not None

    @property
    def passes_the_batch(self) -> bool:
        """Whether some call took all of its tensors from the batch, so that `read_alike` can do the same."""
        return self._from_batch is not None

    def passes_more_than(self, example: Example) -> bool:
        """Whether the step gave the model inputs that the example lacks. It may have given it the targets too."""
        call, targets = example
        spare = self.passes_the_batch and targets is not None
        return self._first is not None and _input_count(*self._first) > _input_count(call.args, call.kwargs) + spare

    def rescales_the_input(self, read: Callable[[Any], Example]) -> bool:
        """Whether the step's input is far from that which ``read`` finds in its batch, as after a normalization.

        An augmentation leaves the mean and the spread near what they were.
        """
        if self._first is None or self.passes_the_batch or self.batch is None:
            return False
        inputs = (read(self.batch)[0].input, self.first_call()[0].input)
        (spread, mean), (new_spread, new_mean) = (torch.std_mean(x.float(), correction=0) for x in inputs)
        return bool(abs(new_mean - mean) > spread or new_spread > 2 * spread or spread > 2 * new_spread)

    def read_alike(self, batch: Any) -> Example:
        """The call with those items of this batch that the step took from its own, and the targets among the rest."""
        assert self._from_batch is not None
        tensors = dict(_tensors(batch))
        seen = Call.of(self._model, *self._from_batch, self._input_name)
        call = seen.map(lambda tensor: tensors[self._paths[id(tensor)]])
        used = {id(tensor) for _, tensor in _tensors((call.args, call.kwargs))}
        unused = [tensor for tensor in tensors.values() if id(tensor) not in used]
        with suppress(TypeError):
            if (targets := targets_of(self._model, batch)) is not None:
                return call, targets
        return call, call.kwargs.get("labels", unused[0] if len(unused) == 1 else None)

    def first_call(self) -> Example:
        """The call as the step made it, for arguments that the step computes, such as a time."""
        assert self._first is not None
        call = Call.of(self._model, *self._first, self._input_name)
        return call, call.kwargs.get("labels")

    def _record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or self._has_ended or self._from_batch:
            return
        self._first = self._first or _copied((args, kwargs))
        leaves = tree_leaves([dict(each) if isinstance(each, Mapping) else each for each in (*args, kwargs)])
        # A number may have been worked out from the batch, as a length is, and would be wrong for another one.
        if all(id(leaf) in self._paths or isinstance(leaf, bool | str | None) for leaf in leaves):
            self._from_batch = args, dict(kwargs)


def _tensors(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, (*path, key))


def _input_count(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
    """Hugging Face's models take two arguments that serve only their loss."""
    return sum(path[-1] not in ("labels", "num_items_in_batch") for path, _ in _tensors((args, kwargs)))


def _copied(value: Any) -> Any:
    return apply_to_collection(value, Tensor, lambda tensor: tensor.detach().clone(), allow_frozen=True)
