"""A forward pass that can be differentiated twice, for the penalties on a gradient."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lipreg.feeding import Call, Model, differentiable, output_of
from lipreg.functional._graph import nodes_between
from lipreg.internals.torch import saves_through_hooks, tree_map_only


def forward_with_term(
    model: Model, call: Call, term: Callable[[Tensor, list[Tensor]], Tensor], forward: Model | None = None
) -> tuple[Any, Tensor]:
    """Run the model once, and return its result and `term(outputs, inputs)`. Without gradients both are detached.

    Args:
        model: A module or a function.
        call: Its arguments.
        term: Differentiates the outputs with respect to the inputs, which for tokens are their embeddings.
        forward: What to run in place of the model, for a caller that is inside the model's call already.
    """
    if torch.compiler.is_compiling():  # as a decorator, `disable` would add seconds to the import
        return torch.compiler.disable(forward_with_term)(model, call, term, forward)
    if not isinstance(call.input, Tensor):
        raise TypeError(f"Inputs of type {type(call.input).__name__} have no Jacobian. Pass a tensor first.")
    learning = torch.is_grad_enabled()
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    may_be_recurrent = not modules or any(isinstance(module, nn.RNNBase) for module in modules)
    kernels = partial(_plain_kernels, recurrent=may_be_recurrent, attention=learning)
    with torch.inference_mode(False), torch.enable_grad(), kernels():
        with differentiable(model, call) as (watched, inputs):
            result = watched.run(forward or model)
        outputs = output_of(result)
        with torch.set_grad_enabled(learning):
            value = term(outputs, inputs)
    if not learning:
        return tree_map_only(Tensor, Tensor.detach, result), value
    for node in nodes_between([outputs, result], [*call.args, *call.kwargs.values()]):
        if saves_through_hooks(node):
            _run_within(kernels, node)
    if sharded := [module for module in modules if hasattr(type(module), "unshard")]:
        value.register_hook(partial(_gather_weights, sharded))
    return result, value


def _gather_weights(modules: list[Any], grad: Tensor) -> None:
    """Gather FSDP2's weights for the term's backward pass, which reads them before FSDP2's own hooks have run."""
    for module in modules:
        module.unshard()


@contextmanager
def _plain_kernels(recurrent: bool, attention: bool) -> Iterator[None]:
    """Turn off what has no second derivative: compiled graphs, cuDNN's recurrent layers and fused attention.

    For a first derivative alone, attention can stay fused. Its plain form keeps a matrix of all pairs of positions.
    """
    # `cudnn.flags` would also read and reset the TF32 switches, which raises once `fp32_precision` is set.
    cudnn = torch.backends.cudnn.enabled
    with torch.compiler.set_stance("force_eager"), sdpa_kernel(SDPBackend.MATH) if attention else nullcontext():
        try:
            torch.backends.cudnn.enabled = cudnn and not recurrent
            yield
        finally:
            torch.backends.cudnn.enabled = cudnn


def _run_within(context: Callable[[], Any], node: Any) -> None:
    """Run a node's backward inside the context. Activation checkpointing repeats the forward pass there, and fails
    unless that uses the same kernels as the first time.

    If the node raises, the context ends when the graph is freed.
    """
    stack = ExitStack()

    def enter(grads: Any) -> None:
        stack.enter_context(context())

    node.register_prehook(enter)
    node.register_hook(lambda results, grads: stack.close())
