"""Independent references for the bounds: explicit Jacobians, and gradient ascent on the model itself."""

import copy
import itertools
import math

import torch
from sklearn.datasets import load_digits
from torch import nn

from lipreg.bounds.inspection import inspecting
from lipreg.bounds.network import Network
from lipreg.bounds.trace import Trace
from lipreg.feeding import Call

ORDERS = [1, 2, math.inf]
DUAL = {1: math.inf, 2: 2, math.inf: 1}


class Lambda(nn.Module):
    """`function(x, *modules)` as a module."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def network_of(model, x):
    with inspecting(model):
        return Network.from_trace(Trace(model, Call((x,), {})))


def uppers(model, x):
    """The upper bound for each p, from one trace."""
    network = network_of(model, x)
    return [network.bound(p) for p in ORDERS]


def jacobian(model, x):
    """The explicit matrix, in float64."""
    model = copy.deepcopy(model).double().eval()
    return torch.autograd.functional.jacobian(lambda x: model(x.clone()).flatten(), x.double()).flatten(1)


def jacobian_norm(model, x, p):
    return torch.linalg.matrix_norm(jacobian(model, x), p).item()


def with_random_statistics(model):
    """Fresh BatchNorm layers are the identity, which would hide mistakes."""
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_var.uniform_(0.2, 2)
            module.running_mean.normal_()
            if module.affine:
                nn.init.normal_(module.weight)
    return model.eval()


def ascend(model, x, p, steps=10):
    """The largest ||J(x)^T u||_q / ||u||_q that gradient ascent on x and u finds, in float64."""
    model, q = copy.deepcopy(model).double().eval().requires_grad_(False), DUAL[p]
    x = x.double().clone().requires_grad_()
    u = torch.randn_like(model(x.clone())).requires_grad_()
    optimizer, best = torch.optim.Adam([{"params": [x], "lr": 0.1}, {"params": [u], "lr": 0.5}]), 0.0
    for _ in range(steps):
        (pulled,) = torch.autograd.grad(model(x.clone()), x, u, create_graph=True)
        ratio = torch.linalg.vector_norm(pulled, q) / torch.linalg.vector_norm(u, q)
        best = max(best, ratio.item())
        if not ratio:
            break
        optimizer.zero_grad()
        (-ratio.log()).backward()
        optimizer.step()
    return best


def flips(model, x, y, radii, p, steps=40):
    """Which samples projected gradient descent on the margin gets misclassified within their radius."""
    radii, delta = radii.to(x.dtype)[:, None], torch.zeros_like(x).flatten(1)
    flipped = torch.zeros(len(x), dtype=torch.bool)
    for step in range(steps):
        logits = model(x + delta.requires_grad_().view_as(x))
        flipped |= logits.argmax(1) != y
        margins = logits.gather(1, y[:, None]) - logits.scatter(1, y[:, None], -math.inf).amax(1, keepdim=True)
        (gradient,) = torch.autograd.grad(margins.sum(), delta)
        if p == 1:
            gradient = gradient * (gradient.abs() == gradient.abs().amax(1, keepdim=True))
        direction = gradient.sign() if p == math.inf else nn.functional.normalize(gradient, p, eps=1e-30)
        delta = delta.detach() - radii * direction / (1 + step) ** 0.5
        if p == math.inf:
            delta = delta.clamp(-radii, radii)
        delta = delta * (radii / delta.norm(p, 1, keepdim=True)).nan_to_num().clamp(max=1)
    return flipped


def digits():
    """Images in [0, 1], and their classes."""
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(y)


def trained(model, x, y, steps=150):
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(x), (steps, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval()


def mlp(*widths, activation=nn.ReLU):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])
