"""A hook that stays behind when its model is copied or pickled."""

from collections.abc import Callable
from typing import Any
from weakref import WeakMethod


class LocalHook:
    """Calls a method while its object lives. A copy of the hook does nothing, so a copy of the model is plain."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method and WeakMethod(method)

    def __call__(self, *args: Any) -> Any:
        method = self._method and self._method()
        return method and method(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LocalHook, ()
