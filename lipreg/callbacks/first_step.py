"""Learn how to feed a model from the way that the user's own step calls it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lipreg.callbacks.network import ForwardWrapper
from lipreg.feeding import Call, Example, KeyPath, targets_of
from lipreg.internals.lightning import is_redirected
from lipreg.internals.torch import tree_leaves
from lipreg.layers import evaluating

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
        self._from_batch: Arguments | None = None  # the first call that took all of its tensors from the batch
        self._seen: Arguments | None = None  # a copy of that call, or else of the very first
        self._part: tuple[nn.Module, Tensor] | None = None  # the first submodule that was called, and its input
        self._hook, self._wrapper = ExitStack(), ExitStack()
        self._has_ended = False
        with suppress(RuntimeError):  # TorchScript takes no hooks
            self._hook.enter_context(model.register_forward_pre_hook(self._record, with_kwargs=True))
        # A LightningModule may call `self.forward(x)`, which runs no hook. After `torch.compile` its steps are
        # attributes of the instance, and removing the wrapper would make them compile again.
        if hasattr(model, "training_step") and "training_step" not in vars(model):
            self._wrapper.callback(_Recorder(model, self._record).remove)
            for part in (child for child in model.children() if list(child.parameters())):
                with suppress(RuntimeError):
                    self._wrapper.enter_context(part.register_forward_pre_hook(self._record_part))

    def __getstate__(self) -> dict[str, Any]:
        """Copying the model copies its hook, and so this object. The copy records nothing."""
        return {"_has_ended": True}

    def end(self) -> None:
        """Stop watching. A hook that saw no call may be part of a compiled graph: it stays, to avoid recompiling."""
        self._has_ended = True
        self._wrapper.close()
        if self.calls_the_model:
            self.release()

    def release(self) -> None:
        """Take everything off the model."""
        self._wrapper.close()
        self._hook.close()

    @property
    def calls_the_model(self) -> bool:
        """Whether the step was seen to call the model."""
        return self._seen is not None

    @property
    def passes_the_batch(self) -> bool:
        """Whether some call took all of its tensors from the batch, so that `read_alike` can do the same."""
        return self._from_batch is not None

    def passes_more_than(self, example: Example) -> bool:
        """Whether the step gave the model more tensors than the example has, apart from the batch's targets."""
        call, targets = example
        may_have_targets = self.passes_the_batch and targets is not None
        most = _input_count(call.args, call.kwargs) + may_have_targets
        return self._seen is not None and _input_count(*self._seen) > most

    def rescales_the_input(self, read: Callable[[Any], Example]) -> bool:
        """Whether the step's input is far from that which ``read`` finds in its batch, as after a normalization.

        An augmentation leaves the mean and the spread near what they were.
        """
        if self.batch is None:
            return False
        if self._seen is not None:
            inputs = read(self.batch)[0].input, self.seen_call()[0].input
        elif self._part is not None:  # the step bypasses `forward`, so see what the part that it calls gets in each
            part, in_step = self._part
            inputs = _input_of(part, self._model, read(self.batch)[0], default=in_step), in_step
        else:
            return False
        (spread, mean), (new_spread, new_mean) = (torch.std_mean(x.float(), correction=0) for x in inputs)
        return bool(abs(new_mean - mean) > spread or new_spread > 2 * spread or spread > 2 * new_spread)

    def read_alike(self, batch: Any) -> Example:
        """The call on the same items of this batch as the step took from its own, and the batch's targets."""
        assert self._from_batch is not None
        tensors = dict(_tensors(batch))
        template = Call.of(self._model, *self._from_batch, self._input_name)
        call = template.map(lambda tensor: tensors[self._paths[id(tensor)]])
        used = {id(tensor) for _, tensor in _tensors((call.args, call.kwargs))}
        unused = [tensor for tensor in tensors.values() if id(tensor) not in used]
        with suppress(TypeError):
            if (targets := targets_of(self._model, batch)) is not None:
                return call, targets
        return call, call.kwargs.get("labels", unused[0] if len(unused) == 1 else None)

    def seen_call(self) -> Example:
        """The call as the step made it. It serves where the step computes arguments of its own, such as a time."""
        assert self._seen is not None
        call = Call.of(self._model, *self._seen, self._input_name)
        return call, call.kwargs.get("labels")

    def _record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or self._has_ended or self._from_batch:
            return
        if is_redirected(module):  # DDP runs the step itself through a call of the LightningModule
            return
        leaves = tree_leaves([dict(each) if isinstance(each, Mapping) else each for each in (*args, kwargs)])
        # Numbers do not count as constants: one may be computed from the batch, as a length is.
        if all(id(leaf) in self._paths or isinstance(leaf, bool | str | None) for leaf in leaves):
            self._from_batch = args, dict(kwargs)
        if self._from_batch or not self._seen:
            self._seen = _copied((args, kwargs))

    def _record_part(self, part: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or self._has_ended or self._part:
            return
        if args and isinstance(args[0], Tensor):
            self._part = part, args[0].detach().clone()


def _input_of(part: nn.Module, model: nn.Module, call: Call, default: Tensor) -> Tensor:
    """What the part is first given in this call of the model. The call goes no further."""
    found: list[Any] = []

    def stop(_: nn.Module, args: tuple[Any, ...]) -> None:
        found.extend(args[:1])
        raise _Found

    with part.register_forward_pre_hook(stop), torch.no_grad(), evaluating(model), suppress(_Found):
        call.map(torch.clone).run(model)
    return found[0] if found and isinstance(found[0], Tensor) else default


class _Found(Exception):
    pass


class _Recorder(ForwardWrapper):
    def __init__(self, module: nn.Module, record: Callable[..., None]) -> None:
        super().__init__(module)
        self.record = record

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.record(self.module, args, kwargs)
        return self.__wrapped__(*args, **kwargs)


def _tensors(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, (*path, key))


def _input_count(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
    """The number of tensors, without the two that Hugging Face's models use only for their loss."""
    return sum(path[-1] not in ("labels", "num_items_in_batch") for path, _ in _tensors((args, kwargs)))


def _copied(value: Any) -> Any:
    return apply_to_collection(value, Tensor, lambda tensor: tensor.detach().clone(), allow_frozen=True)
