"""A model as a graph of ATen operations that mutate nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import OutputKind
from torch.nn.functional import batch_norm

from lipreg.bounds.inspection import DataAsCopy, copy_to, exporting
from lipreg.bounds.resampling import NEAREST, SEPARABLE, blends, copies
from lipreg.feeding import Call, output_of
from lipreg.internals.torch import set_vmap_fallback_warning, tree_leaves
from lipreg.norms import widened

# These read the shape of their input, and none of its values.
_SHAPE_ONLY = {"empty_like", "full_like", "ones_like", "zeros_like", "new_empty", "new_full", "new_ones", "new_zeros"}

# Replacements that give the same values when the trace is run. `detach` would hide a slope from autograd, `view` fails
# on some memory layouts, and the others lack a derivative or are slow under `torch.vmap`.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "aten.detach.default": lambda x: x,
    "aten.view.default": torch.reshape,
    "aten._unsafe_view.default": torch.reshape,
    "aten.copy.default": lambda target, source, non_blocking=False: source.expand_as(target),
    "aten._native_batch_norm_legit_no_training.default": lambda x, weight, bias, mean, variance, momentum, eps: [
        batch_norm(x, mean, variance, weight, bias, eps=eps)
    ],
}


def operation_name(node: fx.Node) -> str:
    """The operation without namespace or overload: `aten.add.Tensor` is `add`."""
    return getattr(node.target, "__name__", node.name).partition(".")[0]


def module_name(node: fx.Node) -> str:
    """The dotted name of the innermost module that ran `node`; empty for the model itself."""
    paths = ["", *(path for path, _ in node.meta.get("nn_module_stack", {}).values())]
    return ".".join(part for part in paths[-1].split(".")[1:] if part != "_orig_mod")


@contextmanager
def vectorizing() -> Iterator[None]:
    """Silence `torch.vmap`'s warning about operations that it has to run one sample at a time."""
    set_vmap_fallback_warning(False)
    try:
        yield
    finally:
        set_vmap_fallback_warning(True)


def as_one_vector(result: Any) -> Tensor:
    """A model's `logits` if it names any, or else all of its outputs."""
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    if not outputs or hasattr(result, "logits") or (isinstance(result, Mapping) and "logits" in result):
        return output_of(result)
    return outputs[0] if len(outputs) == 1 else torch.cat([output.flatten() for output in outputs])


def further_inputs(call: Call) -> list[Tensor]:
    """The tensors of a call that are held fixed."""
    found: list[Tensor] = []
    _map_further(call, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


class Trace:
    """What a model computes on arguments of one shape. Build it inside `inspecting`.

    Args:
        read: Finds the output in what the model returns.

    Attributes:
        input: The node of the model's input.
        further: The nodes of the call's other tensors, in the order of `further_inputs`.
        output: The node of the model's result.
        operations: In order, the nodes that lead to the result and are random or depend on the input.
        sources: For each other node, the weights, buffers and further inputs from which its value is computed.
        resamplings: For each node that resizes an image, the maps that torch may apply. The first is that for the
            traced memory layout.
        device: Where the trace runs: on the model's device, or on the CPU if that device lacks float64.
    """

    def __init__(self, model: nn.Module, call: Call, read: Callable[[Any], Tensor] = as_one_vector) -> None:
        self._model, self._further = _OnTensors(model, call, read), further_inputs(call)
        self._program = _export(self._model, (call.input, *self._further))
        signature, nodes = self._program.graph_signature, {node.name: node for node in self._program.graph.nodes}
        (output,) = (spec.arg.name for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT)
        self.input, *self.further = (nodes[name] for name in signature.user_inputs)
        self.output: fx.Node = nodes[output]
        self.device = widened(call.input.new_empty(0)).device
        self._names = {nodes[spec.arg.name]: spec.target for spec in signature.input_specs if spec.target}

        needed = {self.output}
        for node in reversed(nodes.values()):
            if node in needed and not _reads_shape_only(node):
                needed.update(node.all_input_nodes)

        self.operations: list[fx.Node] = []
        self.sources: dict[fx.Node, set[fx.Node]] = {}
        for node in nodes.values():
            if node not in needed or node is self.input:
                continue
            if node.op == "placeholder":
                self.sources[node] = {node}
            elif _reads_shape_only(node):
                self.sources[node] = set()
            elif _is_random(node) or any(source not in self.sources for source in node.all_input_nodes):
                self.operations.append(node)
            else:
                self.sources[node] = set().union(*(self.sources[source] for source in node.all_input_nodes))
        readers = dict.fromkeys(NEAREST, copies) | dict.fromkeys(SEPARABLE, blends)
        self.resamplings: dict[fx.Node, list[Any]] = {
            node: reader(node, self.device) for node in self.operations if (reader := readers.get(operation_name(node)))
        }

    @property
    def results(self) -> list[Tensor]:
        """Tensors without data that have the shape and type of the operations' results."""
        return [y for y in tree_leaves([node.meta.get("val") for node in self.operations]) if isinstance(y, Tensor)]

    @property
    def uses_half_precision(self) -> bool:
        """Whether any result has fewer than 32 bits, be it by the weights' type, a cast or autocast."""
        return any(y.is_floating_point() and y.element_size() < 4 for y in self.results)

    def state(self) -> dict[fx.Node, Any]:
        """The model's own weights, buffers and other tensors, as they are now."""
        own = chain(
            self._model.named_parameters(remove_duplicate=False), self._model.named_buffers(remove_duplicate=False)
        )
        by_name = {**self._program.state_dict, **self._program.constants, **dict(own)}
        return {node: by_name[name] for node, name in self._names.items()}

    def constants(self, dtype: torch.dtype, further: Sequence[Tensor] | None = None) -> dict[fx.Node, Any]:
        """A copy of the operations' fixed arguments, the floating-point ones in `dtype`.

        Those that are computed, as a parametrized weight is, are computed in the model's own precision.
        """
        known = self.state() | dict(zip(self.further, further or self._further, strict=True))
        for node in self.sources:
            if node.op == "get_attr":
                known[node] = attrgetter(str(node.target))(self._program.graph_module)
            elif node not in known:
                known[node] = _evaluate(node, _blank if _reads_shape_only(node) else known.__getitem__)
        used = {self.output, *(source for node in self.operations for source in node.all_input_nodes)}
        return {
            node: copy_to(value, self.device, dtype) if isinstance(value, Tensor) else value
            for node, value in known.items()
            if node in used
        }

    def function(
        self, dtype: torch.dtype, further: Sequence[Tensor] | None = None, until: fx.Node | None = None
    ) -> Callable[[Tensor], Tensor]:
        """The model as a differentiable function that computes in `dtype`. With `until`, it returns that node."""
        constants, output = self.constants(dtype, further), until or self.output
        last_reader = {source: node for node in self.operations for source in node.all_input_nodes}

        def run(x: Tensor) -> Tensor:
            values = {**constants, self.input: x}
            for node in self.operations:
                if output in values:
                    break
                values[node] = self.execute(node, values, dtype)
                for source in node.all_input_nodes:
                    if last_reader[source] is node:
                        del values[source]
            return values[output]

        return run

    def execute(self, node: fx.Node, values: Mapping[fx.Node, Any], dtype: torch.dtype) -> Any:
        """Run one node on the given values of its arguments. Any floating-point type that it names becomes `dtype`."""

        def resolve(argument: Any) -> Any:
            if isinstance(argument, fx.Node):
                return values[argument]
            if isinstance(argument, torch.device):
                return self.device
            return dtype if isinstance(argument, torch.dtype) and argument.is_floating_point else argument

        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), resolve)  # type: ignore[misc]
        if maps := self.resamplings.get(node):
            return maps[0](args[0])
        function: Any = _STAND_INS.get(str(node.target), node.target)
        return function(*args, **kwargs)


class _OnTensors(nn.Module):
    """A model that takes the tensors of a call, the input first, and returns one tensor."""

    def __init__(self, model: nn.Module, call: Call, read: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model, self.call, self.read = model, call, read

    def forward(self, x: Tensor, *further: Tensor) -> Tensor:
        supply = iter(further)
        with DataAsCopy():
            return self.read(_map_further(self.call, lambda _: next(supply)).with_input(x).run(self.model))


def _map_further(call: Call, function: Callable[[Tensor], Tensor]) -> Call:
    return call.with_input(None).map(function)  # type: ignore[arg-type]


def _export(wrapper: _OnTensors, tensors: tuple[Tensor, ...]) -> torch.export.ExportedProgram:
    model = wrapper.model
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name} is not initialized yet. Run the model once first.")
        if not weight.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity, so the model has no Lipschitz constant.")
    try:
        with exporting(model):
            program = torch.export.export(wrapper, tensors, strict=False)
            # This rewrites in-place operations, also on views, as pure ones. Only `type_as` is decomposed, because it
            # would seem to depend on the values of `other`.
            return program.run_decompositions({torch.ops.aten.type_as.default: lambda x, other: x.to(other.dtype)})
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"Cannot trace {type(model).__name__} on an input of shape {tuple(tensors[0].shape)}. Its forward must "
            "accept that input, and must not branch on a tensor's values or use NumPy, `.data` or TorchScript. "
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
