"""A user's network as plain data: the sequence of torch's core operators that it applies.

torch's own archives of an exported program may hold pickles and Python expressions, so they are no safe way to open a
model from elsewhere. A graph can name only operators that compute tensors from tensors.
"""

import copy
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

BATCH = 32  # a graph has fixed shapes, so it takes this many samples at a time
_SETTINGS = (torch.dtype, torch.layout, torch.memory_format)

Graph = dict[str, Any]


def trace(model: nn.Module, samples: Tensor) -> Graph:
    """Return the graph of ``model`` in eval mode, once it has given the model's outputs on ``samples``.

    The graph refers to the weights by their state-dict keys, so it stays valid while they are trained.
    """
    model, x = copy.deepcopy(model).cpu().float().eval(), _filled(samples[:BATCH])
    with torch.no_grad():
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
    torch.testing.assert_close(runner(graph, weights)(x), expected, rtol=1e-3, atol=1e-4)
    return graph


def runner(graph: Graph, weights: Mapping[str, Tensor]) -> Callable[[Tensor], Tensor]:
    """Return the function that the graph computes with these weights, for any number of samples."""
    steps = [(step, _operator(step["operator"])) for step in graph["steps"]]
    fixed = {name: weights[key] for name, key in graph["weights"].items()}
    for name, constant in graph["constants"].items():
        fixed[name] = torch.tensor(constant["values"], dtype=_decode(constant["dtype"], {}))
    fixed = {name: value.float() if value.is_floating_point() else value for name, value in fixed.items()}

    def run(x: Tensor) -> Tensor:
        values = fixed | {graph["input"]: _filled(x, graph["batch"])}
        for step, function in steps:
            kwargs = {key: _decode(value, values) for key, value in step["kwargs"].items()}
            values[step["name"]] = function(*_decode(step["args"], values), **kwargs)
        return values[graph["output"]][: len(x)]

    return lambda x: torch.cat([run(part) for part in x.split(graph["batch"])])


def _filled(x: Tensor, size: int = BATCH) -> Tensor:
    return x[torch.arange(size) % len(x)]


def _operator(name: str) -> Callable[..., Any]:
    if name == "getitem":
        return operator.getitem
    family, _, overload = name.partition(".")
    function: Any = getattr(getattr(torch.ops.aten, family, None), overload, None)
    if not {torch.Tag.core, torch.Tag.pointwise} & set(getattr(function, "tags", ())):
        raise ValueError(f"{name} is not one of torch's core operators")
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
