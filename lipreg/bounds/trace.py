"""A model as a graph of ATen operations that mutate nothing."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import OutputKind
from torch.utils._pytree import tree_leaves

from lipreg.layers import evaluating

# These read the shape of their input, and none of its values.
_SHAPE_ONLY = {"empty_like", "full_like", "ones_like", "zeros_like", "new_empty", "new_full", "new_ones", "new_zeros"}

# The same values, in a form that has the true derivative and accepts any memory layout.
_STAND_INS: dict[str, Callable[..., Tensor]] = {
    "aten.detach.default": lambda x: x,
    "aten.view.default": torch.reshape,
    "aten._unsafe_view.default": torch.reshape,
    "aten.copy.default": lambda target, source, non_blocking=False: source.expand_as(target),
}


@contextmanager
def inspecting(model: nn.Module) -> Iterator[None]:
    """Run `model` in eval mode, whatever the caller's autograd mode, then restore modes and the random state."""
    device = next(chain(model.parameters(), model.buffers()), torch.empty(0)).device
    with (
        evaluating(model),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def as_input(model: nn.Module, x: Tensor) -> Tensor:
    """A checked copy of `x`, on the device and in the precision of `model`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"The model's input must be one tensor, without the targets, got {type(x).__name__}.")
    if not x.is_floating_point():
        raise TypeError(
            f"A Lipschitz constant needs a floating-point input, got {x.dtype}. "
            "If the model starts with an embedding or a conversion, pass the part that follows it."
        )
    if not x.numel() or not x.isfinite().all():
        raise ValueError("The model's input is empty, or holds NaN or infinity.")
    like = next((weight for weight in model.parameters() if weight.is_floating_point()), x)
    return x.detach().to(like.device, like.dtype, copy=True)


def operation_name(node: fx.Node) -> str:
    """The operation without namespace or overload: `aten.add.Tensor` is `add`."""
    return getattr(node.target, "__name__", node.name).partition(".")[0]


def module_name(node: fx.Node) -> str:
    """The dotted name of the innermost module that ran `node`; empty for the model itself."""
    paths = ["", *(path for path, _ in node.meta.get("nn_module_stack", {}).values())]
    return ".".join(part for part in paths[-1].split(".")[1:] if part != "_orig_mod")


def execute(node: fx.Node, values: Mapping[fx.Node, Any], dtype: torch.dtype) -> Any:
    """Run one node on the given values of its arguments, with `dtype` for any precision that it asks for."""

    def resolve(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return values[argument]
        return dtype if isinstance(argument, torch.dtype) and argument.is_floating_point else argument

    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), resolve)  # type: ignore[misc]
    function: Any = _STAND_INS.get(str(node.target), node.target)
    return function(*args, **kwargs)


class OneOutput(nn.Module):
    """A model whose outputs, if it has several, are joined into one vector."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        outputs = [leaf for leaf in tree_leaves(self.model(x)) if isinstance(leaf, Tensor)]
        if not outputs:
            raise TypeError("The model returns no tensor.")
        return outputs[0] if len(outputs) == 1 else torch.cat([output.flatten() for output in outputs])


class Trace:
    """What a model computes on inputs of one shape. Build and use it inside `inspecting`.

    Attributes:
        input: The node of the model's input.
        output: The node of its result.
        operations: In order, the nodes that lead to the result and are random or depend on the input.
    """

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        program = _export(model, example)
        signature, nodes = program.graph_signature, {node.name: node for node in program.graph.nodes}
        (output,) = (spec.arg.name for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT)
        self.input: fx.Node = nodes[signature.user_inputs[0]]
        self.output: fx.Node = nodes[output]
        self.operations: list[fx.Node] = []

        needed = {self.output}
        for node in reversed(nodes.values()):
            if node in needed and not _reads_shape_only(node):
                needed.update(node.all_input_nodes)

        # Whatever does not depend on the input, such as a parametrized weight, is computed once.
        state = {**program.state_dict, **program.constants}
        known = {nodes[spec.arg.name]: state[spec.target] for spec in signature.input_specs if spec.target}
        for node in nodes.values():
            if node not in needed or node.op == "placeholder":
                continue
            if node.op == "get_attr":
                known[node] = attrgetter(node.target)(program.graph_module)
            elif _reads_shape_only(node):
                known[node] = _evaluate(node, _blank)
            elif _is_random(node) or any(source not in known for source in node.all_input_nodes):
                self.operations.append(node)
            else:
                known[node] = _evaluate(node, known.__getitem__)
        used = {self.output, *(source for node in self.operations for source in node.all_input_nodes)}
        self._constants = {node: value for node, value in known.items() if node in used}

    @property
    def uses_half_precision(self) -> bool:
        """Whether any result has fewer than 32 bits, be it by the weights' type, a cast or autocast."""
        results = tree_leaves([node.meta.get("val") for node in self.operations])
        return any(isinstance(y, Tensor) and y.is_floating_point() and y.element_size() < 4 for y in results)

    def constants(self, dtype: torch.dtype) -> dict[fx.Node, Any]:
        """A copy of the weights and other fixed arguments, the floating-point ones in `dtype`."""
        return {
            node: value.detach().to(dtype if value.is_floating_point() else value.dtype, copy=True)
            if isinstance(value, Tensor)
            else value
            for node, value in self._constants.items()
        }

    def function(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """The model as a differentiable function that computes in `dtype`."""
        constants = self.constants(dtype)

        def run(x: Tensor) -> Tensor:
            values = {**constants, self.input: x}
            for node in self.operations:
                values[node] = execute(node, values, dtype)
            return values[self.output]

        return run


def _export(model: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name} is not initialized yet. Run the model once first.")
        if not weight.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity, so the model has no Lipschitz constant.")
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # advice on deploying the export, which is thrown away
            torch.inference_mode() if any(weight.is_inference() for weight in model.parameters()) else nullcontext(),
        ):
            program = torch.export.export(OneOutput(model), (example,), strict=False)
            # This keeps every other operation whole, but rewrites those that work in place, also on views.
            return program.run_decompositions({torch.ops.aten.type_as.default: lambda x, other: x.to(other.dtype)})
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"Cannot trace {type(model).__name__} on an input of shape {tuple(example.shape)}. Its forward must accept "
            "that input, and must not branch on a tensor's values or use NumPy, `.data` or TorchScript. "
            f"torch.export raised {type(error).__name__}: {cause}"
        ) from error


def _evaluate(node: Any, value_of: Callable[[fx.Node], Any]) -> Any:
    return node.target(*fx.map_arg(node.args, value_of), **fx.map_arg(node.kwargs, value_of))


def _reads_shape_only(node: fx.Node) -> bool:
    return operation_name(node) in _SHAPE_ONLY and len(node.all_input_nodes) == 1


def _blank(node: fx.Node) -> Tensor:
    like = node.meta["val"]
    return torch.empty(like.shape, dtype=like.dtype, device=like.device)


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
