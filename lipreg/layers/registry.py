"""Which weights of a model are linear operators. To support a new layer type, add it to `_operators`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from lipreg.norms import Convolution, Dense, Gain, Operator

from .selectors import Selectors, as_selectors, match_layers
from .sharding import gathered
from .subclasses import transformed_weight

_WRAPPERS = {"_orig_mod", "_forward_module", "_checkpoint_wrapped_module"}  # added by torch.compile and the like


@dataclass(eq=False)
class Layer:
    """One weight and the way it acts.

    Attributes:
        name: The module's dotted name, with a suffix where the module has several weights.
        attribute: The parameter's name in the module.
        third: Which third of the parameter's rows, for attention's packed projections.
        labels: The names and class names that select this layer.
        users: The modules that apply this weight in this way: several if it is tied.
    """

    name: str
    module: nn.Module
    attribute: str
    operator: Operator
    third: int | None = None
    labels: set[str] = field(default_factory=set)
    users: list[nn.Module] = field(default_factory=list)
    kind: str = ""

    @property
    def parameter(self) -> Any:
        """The stored parameter; ``None`` if the module has none or computes its weight from other parameters."""
        return self.module._parameters.get(self.attribute)

    @property
    def is_computed(self) -> bool:
        """Whether a parametrization or a pruning mask stands between the parameters and the weight."""
        return self.attribute not in self.module._parameters

    @property
    def weight(self) -> Tensor:
        """The whole weight, detached."""
        weight = getattr(self.module, self.attribute)
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"The lazy layer {self.name!r} has no weight yet: run the model on an input first.")
        if weight is None and isinstance(self.operator, Gain):
            return torch.ones_like(self.operator.variance)
        return self.part(gathered(weight))

    @property
    def applied_weight(self) -> Tensor:
        """The weight that the input meets, which differs from `weight` if the module's ``forward`` transforms it."""
        transformed = transformed_weight(self.module)
        return self.weight if transformed is None else transformed

    def part(self, tensor: Tensor) -> Tensor:
        """The view of the parameter, or of its gradient, that belongs to this layer."""
        return tensor if self.third is None else tensor.chunk(3)[self.third]


def find_layers(model: nn.Module, layers: Selectors | None = None) -> list[Layer]:
    """The model's dense, convolution, recurrent, attention and BatchNorm weights, or those that ``layers`` selects.

    A tied weight is listed once, unless its users apply it differently, as a convolution and its transpose do.
    """
    found: dict[object, Layer] = {}
    attention_labels: dict[nn.Module, set[str]] = {}
    for name, module in named_modules(model):
        classes = [cls.__name__ for cls in type(module).__mro__ if not cls.__name__.startswith("_")]
        labels = {name, *classes, *attention_labels.get(module, ())}
        if isinstance(module, nn.MultiheadAttention):
            attention_labels[module.out_proj] = labels
        for suffix, attribute, operator, third in _operators(module):
            layer = Layer(".".join(filter(None, (name, suffix))), module, attribute, operator, third, kind=classes[0])
            identity = (id(module), attribute) if layer.parameter is None else id(layer.parameter)
            first = found.setdefault((identity, operator, third), layer)
            first.labels |= {layer.name, *labels}
            first.users.append(module)
    candidates = list(found.values())
    if layers is None:
        return candidates
    selected = {layer for matches in match_layers(candidates, as_selectors(layers)).values() for layer in matches}
    return [layer for layer in candidates if layer in selected]


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its names, which are the same whether or not the model is wrapped."""
    model = getattr(model, "_original_module", model)  # Fabric's wrapper
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    for name, module in model.named_modules(remove_duplicate=False):
        yield ".".join(part for part in name.split(".") if part not in _WRAPPERS), module


def _operators(module: nn.Module) -> Iterator[tuple[str, str, Operator, int | None]]:
    """Yield the name suffix, the parameter's name, the operator and the third of the rows for each weight."""
    if isinstance(module, nn.Linear):
        yield "", "weight", Dense(), None
    elif isinstance(module, _ConvNd):
        yield "", "weight", Convolution.of(module), None
    elif isinstance(module, _BatchNorm) and module.running_var is not None:
        yield "", "weight", Gain(module), None
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        for name in getattr(module, "_flat_weights_names", ("weight_ih", "weight_hh")):
            if name.startswith("weight"):
                yield name, name, Dense(), None
    elif isinstance(module, nn.MultiheadAttention):
        for third, role in enumerate("qkv"):
            if module._qkv_same_embed_dim:
                yield f"{role}_proj", "in_proj_weight", Dense(), third
            else:
                yield f"{role}_proj", f"{role}_proj_weight", Dense(), None
