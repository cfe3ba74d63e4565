"""One weight of a model, and the way it acts."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lipreg.internals.torch import own_parameters
from lipreg.norms import Operator

from .applied import recomputed_weight, transformed_weight
from .sharding import gathered


@dataclass(eq=False)
class Layer:
    """One weight and the way it acts.

    Attributes:
        name: The module's dotted name, with a suffix where the module has several weights.
        attribute: The parameter's name in the module.
        third: Which third of the parameter's rows, for attention's packed projections.
        optional: Whether it counts only when a selector names it, as embeddings and LayerNorm gains do.
        labels: The names and class names that select this layer.
        users: The modules that apply this weight in this way: several if it is tied.
        kind: The class name to show.
    """

    name: str
    module: nn.Module
    attribute: str
    operator: Operator
    third: int | None = None
    optional: bool = False
    labels: set[str] = field(default_factory=set)
    users: list[nn.Module] = field(default_factory=list)
    kind: str = ""

    is_adapted = False

    @property
    def parameter(self) -> Any:
        """The parameter that is trained; ``None`` if the module has none, or computes its weight from others."""
        return own_parameters(self.module).get(self.attribute)

    @property
    def factors(self) -> list[Tensor]:
        """The parameters that a constraint changes."""
        return [self.parameter]

    @property
    def weight(self) -> Tensor:
        """The whole weight, detached."""
        weight = self.parameter
        if weight is None:
            weight = recomputed_weight(self.module, self.attribute)
        if weight is None:  # BatchNorm without gamma
            return torch.ones_like(self.operator.statistics()[0])
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"The lazy layer {self.name!r} has no weight yet: run the model on an input first.")
        if weight.is_complex():
            raise TypeError(f"lipreg measures real weights only, and that of {self.name or self.kind!r} is complex.")
        return self.part(gathered(weight))

    @property
    def applied_weight(self) -> Tensor:
        """The weight that multiplies the input. It differs from `weight` if the module's ``forward`` transforms it."""
        transformed = transformed_weight(self.module)
        return self.weight if transformed is None else transformed

    def obstacle(self) -> str | None:
        """Why the weight can never be constrained."""
        if self.attribute not in own_parameters(self.module):
            return "its weight is already parametrized"
        if self.parameter is None:
            return "it has no weight to scale"
        if not self.parameter.is_floating_point():
            return "its weight is not of a real floating-point type"
        return None if transformed_weight(self.module) is None else "its forward transforms its weight"

    def part(self, tensor: Tensor) -> Tensor:
        """The view of the parameter, or of its gradient, that belongs to this layer."""
        return tensor if self.third is None else tensor.chunk(3)[self.third]
