"""The user's own network, given the training logic of the shipped architectures."""

import copy
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import nn

from lipreg.layers import evaluating
from lipreg.models.base import Architecture, TrainingOptions
from lipreg.prediction.stored import Builder


class OwnNetwork(Architecture):
    """Train the network that a function builds.

    Args:
        input_shape: The shape of one sample.
        num_classes: The number of classes, or None for a continuous target.
        build: Called as ``build(input_shape, num_classes, **arguments)``; or its name, as ``"module:function"``.
        arguments: Its further arguments.
        temperature: The loss sees ``logits / temperature``.
        **options: The optimizer, the schedule and the penalties: see `TrainingOptions`.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int | None,
        build: str | Builder,
        arguments: dict[str, Any] | None = None,
        *,
        temperature: float = 1.0,
        **options: Unpack[TrainingOptions],
    ) -> None:
        network = _built(find(build) if isinstance(build, str) else build, input_shape, num_classes, arguments or {})
        super().__init__(network, input_shape, num_classes, temperature, **options)


def is_architecture(model: object) -> bool:
    return isinstance(model, type) and issubclass(model, Architecture)


def own_network_args(build: str | Builder, model_args: Mapping[str, Any]) -> dict[str, Any]:
    """Sort a study's model arguments into those of `OwnNetwork` and those of the function."""
    ours = {
        name: value for name, value in model_args.items() if name in ("temperature", *TrainingOptions.__annotations__)
    }
    return {
        "build": build,
        "arguments": {name: value for name, value in model_args.items() if name not in ours},
        **ours,
    }


def find(name: str) -> Builder:
    """Import ``"module:function"``, from an installed package or else the current directory."""
    if (here := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(here)
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        raise ImportError(f"cannot find {name}: {error}") from None


def _built(
    build: Builder, input_shape: Sequence[int], num_classes: int | None, arguments: Mapping[str, Any]
) -> nn.Module:
    call = f"{getattr(build, '__name__', 'the model')}({tuple(input_shape)}, {num_classes})"
    try:
        # Without a copy, a function that hands out one pretrained network would start each run where the last ended.
        network = copy.deepcopy(build(tuple(input_shape), num_classes, **arguments))
        if not isinstance(network, nn.Module):
            raise TypeError(f"it returned a {type(network).__name__}, not an nn.Module")
        with torch.no_grad(), evaluating(network):  # this pass also gives lazy layers their weights
            shape = tuple(network(torch.zeros(2, *input_shape)).shape)
    except (TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(f"{call} must build a network that maps a batch to one tensor, but: {error}") from error
    if shape not in ([(2, num_classes)] if num_classes else [(2,), (2, 1)]):
        raise ValueError(f"the network of {call} must give shape {(2, num_classes or 1)} for two samples, got {shape}")
    return network
