"""The versions of a constraint's stored state."""

from collections.abc import Mapping
from typing import Any

VERSION = 2


def layers_of(state: Mapping[str, Any], normalizes: bool) -> Mapping[str, Any]:
    """Each layer's state, in the present format."""
    if state["version"] > VERSION:
        raise ValueError(f"This state has format {state['version']}: it needs a newer release of lipreg.")
    if state["version"] == 1:
        return {name: _from_format_1(layer, normalizes) for name, layer in state["layers"].items()}
    return state["layers"]


def _from_format_1(layer: Mapping[str, Any], normalizes: bool) -> dict[str, Any]:
    """Format 1 has one input size and two Lanczos steps in every update, and stores ``withheld`` as ``gain``."""
    return {
        **layer,
        "sizes": [layer["size"]] if layer["size"] else None,
        "pace": {"level": 3, "updates": 16, "audited_at": 16},
        "withheld": None if normalizes or "gain" not in layer else float(layer["gain"]),
        "settled_as": None,
    }
