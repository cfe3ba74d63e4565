"""Walking the graph that autograd recorded."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from lipreg.internals.torch import tree_leaves


def nodes_between(outputs: Iterable[Any], inputs: Iterable[Any] = ()) -> Iterator[Any]:
    """Each node that the outputs depend on, short of those that made the inputs. Both may hold nested collections."""
    pending, seen = list(_makers(outputs)), {None, *_makers(inputs)}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            yield node


def _makers(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        leaves = [value] if isinstance(value, Tensor) else tree_leaves(value)
        yield from (leaf.grad_fn for leaf in leaves if isinstance(leaf, Tensor))
