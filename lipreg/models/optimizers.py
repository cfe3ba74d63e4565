"""The optimizers that the models train with."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lipreg.functional import penalized_weights
from lipreg.models.blocks import last_dense_layer

OptimizerName = Literal["adam", "adamw", "sgd", "muon"]


def build_optimizer(name: OptimizerName, model: nn.Module, lr: float, weight_decay: float, fused: bool) -> Optimizer:
    """The optimizer of that name, for all of the model's parameters."""
    if name == "muon":
        return MuonWithAdamW(model, lr, weight_decay)
    settings: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "fused": fused or None}
    if name == "sgd":
        settings |= {"momentum": 0.9, "nesterov": True}
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[name]
    return kind(model.parameters(), **settings)


class MuonWithAdamW(Optimizer):
    """One optimizer: torch's Muon for the hidden matrices and kernels, and AdamW for the other parameters.

    Those are the biases, gains and embeddings, and the last dense layer. A kernel is updated as a matrix with a row for
    each filter. Muon's updates are scaled to the size of AdamW's, so one learning rate suits both.

    Args:
        model: Its hidden weights become the first parameter group, and the rest the second.
        lr: The learning rate.
        weight_decay: Decoupled weight decay, on all parameters.
    """

    def __init__(self, model: nn.Module, lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        outer = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        if head := last_dense_layer(model):
            outer.append(head)
        hidden = set(penalized_weights(model)) - set(nn.ModuleList(outer).parameters())
        groups = [
            {"params": [p for p in model.parameters() if (p in hidden) == muon], "muon": muon} for muon in (True, False)
        ]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "muon": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what the closure did."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            settings = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
            if not (parameters := [p for p in group["params"] if p.grad is not None]):
                continue
            if group["muon"]:
                self._update_as_matrices(parameters, settings)
            else:
                self._update(torch.optim.AdamW(parameters, **settings), parameters)
        return loss

    def _update_as_matrices(self, weights: list[Any], settings: dict[str, Any]) -> None:
        matrices = [weight.detach().flatten(1) for weight in weights]
        for matrix, weight in zip(matrices, weights, strict=True):
            matrix.grad = weight.grad.flatten(1)
        self._update(torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **settings), weights)
        for matrix, weight in zip(matrices, weights, strict=True):
            if not weight.is_contiguous():  # flattening made a copy
                weight.copy_(matrix.view(weight.shape))

    def _update(self, rule: Optimizer, parameters: list[Tensor]) -> None:
        """Step a throwaway optimizer on this one's state, which so remains the only state to save and load."""
        for tensor, parameter in zip(rule.param_groups[0]["params"], parameters, strict=True):
            rule.state[tensor] = self.state[parameter]
        inspect.unwrap(type(rule).step)(rule)  # without torch's wrapper, which would run the global step hooks again
