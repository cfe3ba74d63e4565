"""Walking the graph that autograd recorded."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from torch import Tensor

from lipreg.internals.torch import tree_leaves


def nodes_between(outputs: Any, inputs: Any = ()) -> Iterator[Any]:
    """Each node that the outputs depend on, short of those that made the inputs. Both may be nested collections."""
    pending, seen = list(_makers(outputs)), {None, *_makers(inputs)}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
            yield node


def _makers(values: Any) -> Iterable[Any]:
    return (value.grad_fn for value in tree_leaves(values) if isinstance(value, Tensor))


def saves_through_hooks(node: Any) -> bool:
    """Whether an autograd node gets a saved tensor from a hook, as it does under activation checkpointing."""
    for name in _raw_saved_names(type(node)):
        saved = getattr(node, name)
        if any(each is not None and each.unpack_hook for each in (saved if isinstance(saved, tuple) else (saved,))):
            return True
    return False


@cache
def _raw_saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
