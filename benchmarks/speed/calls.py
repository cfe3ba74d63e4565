"""The kernels that a constraint would launch on a GPU, counted on any device: ATen calls that compute something."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.speed import cases
from benchmarks.speed.constraints import plain_loop
from benchmarks.speed.harness import Row, Target

CASE = replace(cases.RESNET, input_shape=(3, 32, 32))  # smaller images take less time, and as many calls


def sgd(network: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(network.parameters(), 1e-3, fused=True)


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.name()
        if not (function.is_view or "empty" in name or "_unsafe_view" in name or name.startswith("profiler")):
            # A list of tensors takes one kernel only if each has a partner of its own shape.
            pairs = zip(*args[:2], strict=True) if "_foreach" in name and args[1:] and type(args[1]) is list else ()
            one_by_one = any(torch.is_tensor(b) and a.shape != b.shape for a, b in pairs)
            self.calls += len(args[0]) if one_by_one else 1
        return function(*args, **kwargs or {})


def count(step: Callable[[], object], repeats: int) -> float:
    with mock.patch.object(torch.Tensor, "is_cpu", False), Counter() as counter:  # lipreg then takes its GPU path
        step()
    return counter.calls


def rows() -> Iterator[Row]:
    limits = {"l-inf": 60, "l-inf clip": 100, "spectral": 230, "torch": None}
    targets = tuple(
        Target(f"{name}: calls added", lambda s, name=name: s[name] - s["plain"], at_most=limit, format="{:.0f}")  # type: ignore[misc]
        for name, limit in limits.items()
    )
    for name, case in {"SGD": replace(CASE, optimizer=sgd), "Adam": CASE}.items():
        contenders = partial(plain_loop, case, *limits)
        yield Row("ATen calls", f"ResNet-18, {name}, 100 steps", contenders, targets, 100, False, count)
