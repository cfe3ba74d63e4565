"""A hook that does nothing in a copied or pickled model."""

from typing import Any
from weakref import ref


class LocalHook:
    """Calls a method while its object lives. A copy of the hook does nothing, so a copy of the model is plain."""

    def __init__(self, method: Any = None) -> None:
        self._owner = method and ref(method.__self__)  # torch.compile cannot trace a WeakMethod
        self._function = method and method.__func__

    def __call__(self, *args: Any) -> Any:
        owner = None if self._owner is None else self._owner()
        return None if owner is None else self._function(owner, *args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LocalHook, ()
