"""A layer with peft's LoRA adapters. Its operator is the merged weight, of which only the adapters may change."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from .layer import Layer
from .sharding import gathered


def is_lora(module: nn.Module) -> bool:
    """Whether the module is one of peft's LoRA wrappers, found without importing peft."""
    return hasattr(type(module), "get_delta_weight") and hasattr(module, "lora_A") and hasattr(module, "base_layer")


@dataclass(eq=False)
class AdaptedLayer(Layer):
    """``module`` is peft's wrapper, and ``attribute`` names the weight of the layer inside it."""

    module: Any

    is_adapted = True

    @property
    @override
    def factors(self) -> list[Tensor]:
        """One factor of each adapter that is in use. Scaling them all scales what the adapters add to the weight."""
        wrapper = self.module
        pairs = (
            (wrapper.lora_B[name].weight, wrapper.lora_A[name].weight)
            if name in wrapper.lora_A
            else (wrapper.lora_embedding_B[name], wrapper.lora_embedding_A[name])
            for name in self._adapters
        )
        return [a if a.requires_grad and not b.requires_grad else b for b, a in pairs]

    @property
    @override
    def parameter(self) -> Any:
        return next(iter(self.factors), self._base.parameter)

    @property
    def frozen_weight(self) -> Tensor:
        """The weight without the adapters."""
        return self._base.weight.to(self.parameter.dtype)

    @property
    @override
    def weight(self) -> Tensor:
        if any(name in self.module.lora_variant for name in self._adapters):
            raise TypeError(f"{self.name!r} has a variant of LoRA, such as DoRA. Merge it to measure the layer.")
        with torch.no_grad(), torch.autocast(self.parameter.device.type, enabled=False):
            return sum((gathered(self.module.get_delta_weight(name)) for name in self._adapters), self.frozen_weight)

    @override
    def obstacle(self) -> str | None:
        if not self._adapters:
            return "its LoRA adapter is merged or not in use"
        if any(name in self.module.lora_variant for name in self._adapters):
            return "it has a variant of LoRA, such as DoRA"
        return self._base.obstacle() or ("it trains beside its adapter" if self._base.parameter.requires_grad else None)

    @property
    def _base(self) -> Layer:
        return Layer(self.name, self.module.get_base_layer(), self.attribute, self.operator)

    @property
    def _adapters(self) -> list[str]:
        wrapper = self.module
        if wrapper.merged or wrapper.disable_adapters:
            return []
        return [name for name in wrapper.active_adapters if name in wrapper.lora_A or name in wrapper.lora_embedding_A]
