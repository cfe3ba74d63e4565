"""A user's network as plain data: the sequence of torch's core operators that it applies.

torch's own archives of an exported program may hold pickles and Python expressions, so they are no safe way to open a
model from elsewhere. A graph can name only operators that compute new tensors from tensors, and is first run on the
meta device, which checks its shapes and finds its need of memory without allocating any.
"""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from lipreg.bounds.inspection import exporting
from lipreg.data.memory import require_memory

BATCH = 32  # a graph has fixed shapes, so it takes this many samples at a time
_SETTINGS = (torch.dtype, torch.layout, torch.memory_format)

Graph = dict[str, Any]


def trace(model: nn.Module, samples: Tensor) -> Graph:
    """Return the graph of ``model`` in eval mode, once it has given the model's outputs on ``samples``.

    The graph refers to the weights by their state-dict keys, so it stays valid while they are trained.
    """
    model, x = copy.deepcopy(model).cpu().float().eval(), _filled(samples[:BATCH])
    with torch.no_grad(), exporting(model):
        expected, weights = model(x.clone()), model.state_dict()
        program = torch.export.export(model, (x,), strict=False).run_decompositions()
    graph: Graph = {"batch": BATCH, "weights": {}, "constants": {}, "steps": []}
    for spec in program.graph_signature.input_specs:
        if spec.target is None:
            graph["input"] = spec.arg.name
        elif spec.target in weights:
            graph["weights"][spec.arg.name] = spec.target
        else:
            constant = program.constants[spec.target]
            graph["constants"][spec.arg.name] = {"values": constant.tolist(), "dtype": _encode(constant.dtype)}
    (graph["output"],) = program.graph_signature.user_outputs
    for node in program.graph.nodes:
        if node.op == "call_function" and node.users:
            name = "getitem" if node.target is operator.getitem else str(node.target).removeprefix("aten.")
            kwargs = {key: _encode(value) for key, value in node.kwargs.items()}
            graph["steps"].append({"name": node.name, "operator": name, "args": _encode(node.args), "kwargs": kwargs})
    torch.testing.assert_close(runner(graph, weights, x.shape[1:])(x), expected, rtol=1e-3, atol=1e-4)
    return graph


def runner(graph: Graph, weights: Mapping[str, Tensor], input_shape: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """Return the function that the graph computes with these weights, for any number of samples."""
    fixed = {name: weights[key] for name, key in graph["weights"].items()}
    for name, constant in graph["constants"].items():
        fixed[name] = torch.tensor(constant["values"], dtype=_decode(constant["dtype"], {}))

    def start(x: Tensor) -> dict[str, Any]:
        moved = {name: v.to(x.device, torch.float32 if v.is_floating_point() else None) for name, v in fixed.items()}
        return moved | {graph["input"]: x}

    def run(x: Tensor) -> Tensor:
        *_, values = _steps(graph, start(_filled(x, graph["batch"])), "cpu")
        return values[graph["output"]][: len(x)]

    rehearsal = _steps(graph, start(torch.empty(graph["batch"], *input_shape, device="meta")), "meta")
    sizes = (sum(map(_bytes, _leaves(list(values.values())))) for values in rehearsal)
    require_memory(max(sizes), "The network", "Predict on a machine with more.")
    return lambda x: torch.cat([run(part) for part in x.split(graph["batch"])])


def _steps(graph: Graph, values: dict[str, Any], device: str) -> Iterator[dict[str, Any]]:
    """Compute the graph, and yield the values that are alive at the start and after each step."""
    inputs = [_names([step["args"], *step["kwargs"].values()]) for step in graph["steps"]]
    last_use = {name: number for number, names in enumerate(inputs) for name in names}
    yield values
    for number, step in enumerate(graph["steps"]):
        args = _decode(step["args"], values)
        kwargs = {key: _decode(value, values) for key, value in step["kwargs"].items()}
        if "device" in kwargs or not any(isinstance(leaf, Tensor) for leaf in _leaves([args, *kwargs.values()])):
            kwargs["device"] = device
        values[step["name"]] = _operator(step["operator"])(*args, **kwargs)
        yield values
        for name in inputs[number] - {graph["output"]}:
            if last_use[name] == number:
                del values[name]


def _leaves(nested: Any) -> list[Any]:
    return [leaf for item in nested for leaf in _leaves(item)] if isinstance(nested, list | tuple) else [nested]


def _names(arguments: list[Any]) -> set[str]:
    return {leaf["value"] for leaf in _leaves(arguments) if isinstance(leaf, dict) and "value" in leaf}


def _bytes(value: Any) -> int:
    """The larger of a tensor's size and its storage's: an expanded view exceeds its storage, and a slice keeps it."""
    return max(value.nbytes, value.untyped_storage().nbytes()) if isinstance(value, Tensor) else 0


def _filled(x: Tensor, size: int = BATCH) -> Tensor:
    return x[torch.arange(size) % len(x)]


def _operator(name: str) -> Callable[..., Any]:
    if name == "getitem":
        return operator.getitem
    family, _, overload = name.partition(".")
    function: Any = getattr(getattr(torch.ops.aten, family, None), overload, None)
    is_core = {torch.Tag.core, torch.Tag.pointwise} & set(getattr(function, "tags", ()))
    # In-place and `out` variants change their arguments, and backward operators write at unchecked indices.
    if not is_core or family.endswith("_") or "out" in overload or "backward" in family:
        raise ValueError(f"{name} is not one of torch's core operators that a stored network may use")
    if family.startswith("empty"):  # uninitialized memory could leak earlier data into the output
        return lambda *args, **kwargs: function(*args, **kwargs).zero_()
    return function


def _encode(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_encode(item) for item in argument]
    if isinstance(argument, Node):
        return {"value": argument.name}
    if isinstance(argument, _SETTINGS):
        return {"setting": str(argument).removeprefix("torch.")}
    if isinstance(argument, torch.device):
        return "cpu"
    if not isinstance(argument, int | float | str | None):
        raise TypeError(f"an operator takes a {type(argument).__name__}")
    return argument


def _decode(argument: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_decode(item, values) for item in argument]
    if not isinstance(argument, dict):
        return argument
    if "value" in argument:
        return values[argument["value"]]
    if not isinstance(setting := vars(torch).get(argument["setting"]), _SETTINGS):
        raise ValueError(f"{argument['setting']} is no type, layout or memory format of torch")
    return setting
