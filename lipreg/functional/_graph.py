"""Walking the graph that autograd recorded."""

from collections.abc import Iterable, Iterator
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
