"""Choosing layers by class or by name."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from lipreg.checks import abridged

from .layer import Layer

Selector = str | type
Selectors = Selector | Sequence[Selector]


def as_selectors(layers: Selector | Iterable[Selector]) -> list[str]:
    """One selector or several, as strings, which a checkpoint or a YAML file can hold."""
    selectors = [layers] if isinstance(layers, str) or not isinstance(layers, Iterable) else list(layers)
    if not selectors:
        raise ValueError("No layer is selected: give at least one selector, such as 'Linear' or 'critic.*'.")
    for selector in selectors:
        if not isinstance(selector, Selector):
            raise TypeError(
                "A selector is a class, or a glob for a class name or a dotted name, such as 'Conv*' or 'critic.*'; "
                f"got an instance of {type(selector).__name__}."
            )
    return [selector if isinstance(selector, str) else selector.__name__ for selector in selectors]


def match_layers(layers: Sequence[Layer], selectors: Iterable[str]) -> dict[str, list[Layer]]:
    """The layers that each selector matches.

    Raises:
        ValueError: If a selector matches none. The message lists what exists.
    """
    by_label = defaultdict(list)
    for layer in layers:
        for label in layer.labels:
            by_label[label].append(layer)
    globbed = [label for label in by_label if label != "Conv1D"]  # Hugging Face's dense layer is not one of "Conv*"
    matches = {}
    for selector in selectors:
        labels = [selector] if selector in by_label else [label for label in globbed if fnmatchcase(label, selector)]
        if not labels:
            raise ValueError(f"The selector {selector!r} matches no layer. {_choices(layers, selector)}")
        matches[selector] = [layer for label in labels for layer in by_label[label]]
    return matches


def _choices(layers: Sequence[Layer], selector: str) -> str:
    if any(layer.name.startswith(f"{selector}.") for layer in layers):
        return f"For the layers inside that module, write '{selector}.*'."
    if not layers:
        return "There is none to choose from."
    kinds = abridged(dict.fromkeys(layer.kind for layer in layers))
    return f"Choose from the classes {kinds}, or the names {abridged(layer.name for layer in layers)}."
