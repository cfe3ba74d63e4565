"""The network that a callback works on: finding it by name, and seeing its calls."""

import copy
from typing import Any

from torch import nn

from lipreg.checks import abridged
from lipreg.feeding import Model


def module_name(value: object) -> str | None:
    """Check a callback's ``module`` argument."""
    if not isinstance(value, str | None):
        raise TypeError(f"module is a submodule's name, such as 'net', got a {type(value).__name__}.")
    return value


def submodule(model: nn.Module, name: str | None) -> nn.Module:
    """The module with this dotted name, or without one the model itself."""
    try:
        return model.get_submodule(name or "")
    except AttributeError:
        names = sorted((key for key, _ in model.named_modules() if key), key=lambda key: key.count("."))
        raise ValueError(f"{type(model).__name__} has no submodule {name!r}. Choose from {abridged(names)}.") from None


class ForwardWrapper:
    """Takes the place of a module's ``forward`` until `remove`. Unlike a hook, it sees ``module.forward(x)`` too.

    A subclass defines ``__call__``, and passes the call on to ``__wrapped__``.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.is_removed = module, False
        self.__wrapped__: Model = module.forward  # under this name, `inspect.signature` finds it
        self.was_attribute = "forward" in vars(module)  # as after `torch.compile`, or under another wrapper
        vars(module)["forward"] = self

    def remove(self) -> None:
        """Put the former ``forward`` back. A wrapper that lies under another one comes off together with that."""
        self.is_removed, attributes = True, vars(self.module)
        while isinstance(outer := attributes.get("forward"), ForwardWrapper) and outer.is_removed:
            del attributes["forward"]
            if outer.was_attribute:
                attributes["forward"] = outer.__wrapped__

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        """A copy of the module gets its own plain ``forward``."""
        return copy.deepcopy(self.__wrapped__, memo)
