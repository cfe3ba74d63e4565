"""The two constraints for a plain PyTorch loop."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from lipreg.layers import Selectors
from lipreg.norms import Order

from .handle import Constraint
from .settings import Bound, ConvNorm, ProjectionMethod, ProjectionSettings, SpectralSettings


def project_after_step(
    model: nn.Module,
    optimizer: Optimizer,
    bound: Bound,
    p: Order,
    *,
    layers: Selectors | None = None,
    method: ProjectionMethod = "rescale",
    relative: bool = False,
    strict: bool = False,
    network: bool | str = False,
    input_name: str | None = None,
    example_input: Any = None,
) -> Constraint:
    """Apply ``W <- W / max(1, ||W||_p / bound)`` now and after each ``optimizer.step()``.

    The arguments are those of `lipreg.LipschitzProjection`. Call this once the model is on its device.

    Args:
        example_input: Shows the convolutions' input sizes, and the graph, before the first forward pass does.

    Returns:
        A handle, which is also a context manager.

    Examples:
        >>> import torch
        >>> model = nn.Linear(2, 1)
        >>> model.weight.data = torch.tensor([[3.0, -1.0]])
        >>> handle = project_after_step(model, torch.optim.SGD(model.parameters()), bound=2, p="inf")
        >>> model.weight.data
        tensor([[ 1.5000, -0.5000]])
        >>> handle.remove()
    """
    settings = ProjectionSettings(bound, p, layers, method, relative, strict, network, input_name)
    return Constraint(model, settings).attach([optimizer], example_input)


def normalize_spectrum(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    scale: Bound = 1.0,
    layers: Selectors | None = None,
    conv: ConvNorm = "operator",
    iterations: int | None = None,
    relative: bool = False,
    example_input: Any = None,
) -> Constraint:
    """Train each layer as ``scale * W / sigma(W)``, with no parametrization.

    The arguments are those of `lipreg.SpectralNormalization` and, like the result, of `project_after_step`.

    Examples:
        >>> import torch
        >>> model = nn.Linear(8, 4)
        >>> with normalize_spectrum(model, torch.optim.SGD(model.parameters()), scale=2):
        ...     print(f"{torch.linalg.matrix_norm(model.weight, 2):.3f}")
        2.000
    """
    settings = SpectralSettings(scale, layers, conv, iterations, relative)
    return Constraint(model, settings).attach([optimizer], example_input)
