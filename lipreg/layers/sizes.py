"""The input sizes that a model's convolutions see, on which their l2 norms depend."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lipreg.feeding import Call
from lipreg.internals.torch import is_exporting
from lipreg.norms import Operator, Size

from .applied import with_own_padding
from .layer import Layer


class InputSizes:
    """Records the spatial sizes that each convolution is called on, until removed."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._hooks = {layer: _Recorder(layer.operator) for layer in layers if layer.operator.spatial_axes}
        self.is_recording = bool(self._hooks)
        self._handles = [
            module.register_forward_hook(hook, with_kwargs=True)
            for layer, hook in self._hooks.items()
            for module in layer.users
        ]

    def seen(self, changed_only: bool = False) -> dict[str, list[Size]]:
        """The sizes for each layer that has been called, by name.

        Args:
            changed_only: Leave out the layers that have met no new size since the last call with this option.
        """
        called = {
            layer: hook for layer, hook in self._hooks.items() if hook.sizes != (hook.reported if changed_only else ())
        }
        for hook in called.values() if changed_only else ():
            hook.reported = hook.sizes
        return {
            layer.name: [with_own_padding(layer.module, tuple(map(int, size))) for size in hook.sizes]
            for layer, hook in called.items()
        }

    def remove(self) -> None:
        """Take the hooks off the model."""
        for handle in self._handles:
            handle.remove()


class _Recorder:
    """A forward hook that refers to nothing else, so the model can be copied and pickled with it."""

    def __init__(self, convolution: Any) -> None:
        self.axes, self.grows_with_size = convolution.spatial_axes, convolution.grows_with_size
        self.transposed = convolution.transposed
        self.sizes: tuple[Size, ...] = ()
        self.reported: tuple[Size, ...] = ()

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if is_exporting():
            return
        size = tuple((args[0] if args else next(iter(kwargs.values()))).shape[-self.axes :])
        if self.transposed and (len(args) > 1 or "output_size" in kwargs):
            size = tuple(n + 1 for n in size)  # the matrix for any output size is part of that for a longer input
        if self.grows_with_size:  # only the largest size counts, and torch.compile would recompile for each one kept
            self.sizes = (tuple(max(lengths) for lengths in zip(size, *self.sizes or [size], strict=True)),)
        elif size not in self.sizes:
            self.sizes += (size,)


def sized_operators(model: nn.Module, layers: Sequence[Layer], example_input: Any) -> list[Operator]:
    """Each layer's operator, on the sizes that it sees when the model runs on ``example_input``, if that is given."""
    sizes = InputSizes(layers)
    try:
        if example_input is not None:
            run_example(model, example_input)
    finally:
        sizes.remove()
    seen = sizes.seen()
    return [layer.operator.on_sizes(seen.get(layer.name, ())) for layer in layers]


def run_example(model: nn.Module, example_input: Any) -> Any:
    """Call the model in eval mode on an input, a tuple of arguments, a mapping of keyword arguments or a `Call`."""
    with evaluating(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        if isinstance(example_input, Call):
            return example_input.run(model)
        if isinstance(example_input, Mapping):
            return model(**example_input)
        return model(*example_input) if isinstance(example_input, tuple) else model(example_input)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, then give each module its own mode back, which ``model.train()`` would not."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # an override of `train` may have undone more than the flags
        for module, training in modes:
            module.training = training
