"""The optimizers that the models train with."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lipreg.functional import penalized_weights
from lipreg.models.blocks import last_dense_layer
from lipreg.norms import without_autocast

OptimizerName = Literal["adam", "adamw", "sgd", "muon"]

_MOMENTUM = 0.95
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # Jordan's, applied to each singular value
_ADAMW_UPDATE_SIZE = 0.2  # the typical root mean square of its entries, at a rate of 1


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
    """One optimizer: Muon for the hidden matrices and kernels, and AdamW for the other parameters.

    Those are the biases, gains and embeddings, and the last dense layer. A kernel is updated as a matrix with a row for
    each filter. Muon's updates are scaled to the size of AdamW's, so one learning rate suits both.

    Args:
        model: Its hidden weights become the first parameter group, and the rest the second.
        lr: The learning rate.
        weight_decay: Decoupled weight decay, on all parameters.
    """

    def __init__(self, model: nn.Module, lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        outer: list[nn.Module] = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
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
            if parameters := [p for p in group["params"] if p.grad is not None]:
                (self._muon if group["muon"] else self._adamw)(parameters, group["lr"], group["weight_decay"])
        return loss

    def _muon(self, weights: list[Any], lr: float, weight_decay: float) -> None:
        for weight in weights:
            if weight.is_complex():
                raise TypeError("Muon takes no complex weights. Choose another optimizer.")
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - _MOMENTUM)
            update = _orthogonalized(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))  # Nesterov's form
            size = _ADAMW_UPDATE_SIZE * math.sqrt(max(update.shape))
            weight.mul_(1 - lr * weight_decay).sub_(update.reshape(weight.shape), alpha=lr * size)

    def _adamw(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        """Step a temporary AdamW on this optimizer's ``state``, so that there is one state to save and load."""
        adamw = torch.optim.AdamW(parameters, lr, weight_decay=weight_decay)
        adamw.state = self.state
        inspect.unwrap(type(adamw).step)(adamw)  # without torch's wrapper, which would run the global step hooks again


def _orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near to 1, by Muon's five Newton-Schulz steps.

    `torch.optim.Muon` always takes them in bfloat16, whose products are very slow on a CPU without AVX-512.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    slow = matrix.is_cpu and torch.backends.cpu.get_cpu_capability() != "AVX512"
    matrix = matrix.to(torch.float32 if slow else torch.bfloat16)
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    linear, cubic, quintic = _POLYNOMIAL
    with without_autocast(matrix):
        for _ in range(5):
            gram = matrix @ matrix.T
            matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
