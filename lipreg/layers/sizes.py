"""The input sizes that a model's convolutions see, on which their l2 norms depend."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lipreg.norms import Convolution, Operator

from .registry import Layer
from .subclasses import with_own_padding

Size = tuple[int, ...]


class InputSizes:
    """Records the largest spatial size, axis by axis, that each convolution is called on, until removed."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        convolutions = {layer: layer.operator for layer in layers if isinstance(layer.operator, Convolution)}
        self._hooks = {layer: _LargestInput(len(conv.kernel_size)) for layer, conv in convolutions.items()}
        self._handles = [
            module.register_forward_pre_hook(hook) for layer, hook in self._hooks.items() for module in layer.users
        ]

    def seen(self) -> dict[str, Size]:
        """The size for each layer that has been called, by name."""
        called = {layer: tuple(map(int, hook.size)) for layer, hook in self._hooks.items() if hook.size}
        return {layer.name: with_own_padding(layer.module, size) for layer, size in called.items()}

    def remove(self) -> None:
        """Take the hooks off the model."""
        for handle in self._handles:
            handle.remove()


class _LargestInput:
    """A forward pre-hook that refers to nothing else, so the model can be copied and pickled with it."""

    def __init__(self, axes: int) -> None:
        self.axes = axes
        self.size: Size = ()

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and not torch.compiler.is_exporting():
            self.size = largest(self.size, tuple(args[0].shape[-self.axes :]))


def largest(*sizes: Size) -> Size:
    """The maximum along each axis. An empty size stands for one that is not known."""
    return tuple(max(lengths) for lengths in zip(*(size for size in sizes if size), strict=True))


def sized_operators(model: nn.Module, layers: Sequence[Layer], example_input: Any) -> list[Operator]:
    """Each layer's operator, at the size that it sees when the model runs on ``example_input``, if that is given."""
    sizes = InputSizes(layers)
    try:
        if example_input is not None:
            run_example(model, example_input)
    finally:
        sizes.remove()
    seen = sizes.seen()
    return [
        layer.operator.at(seen[layer.name])
        if isinstance(layer.operator, Convolution) and layer.name in seen
        else layer.operator
        for layer in layers
    ]


def run_example(model: nn.Module, example_input: Any) -> Any:
    """Call the model in eval mode on an input, a tuple of arguments or a mapping of keyword arguments."""
    with evaluating(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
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
        model.train(modes[0][1])  # some modules do more in this method than set the flag
        for module, training in modes:
            module.training = training
