"""A lower bound on the Lipschitz constant: the largest Jacobian norm found on a batch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import one_hot

from lipreg.bounds.balls import DUAL, lengths, steepest
from lipreg.bounds.inspection import copy_to, differentiating
from lipreg.bounds.trace import Trace

_MAX_EXACT_OUTPUTS = 32  # up to here a whole Jacobian costs no more than the iteration
_ITERATIONS = 16
_JITTER = 1e-10  # relative to each entry of the example; absolute where that is 0


def largest_jacobian_norm(trace: Trace, example: Tensor, p: float) -> float:
    """Search each sample for the output direction u that maximizes ||J^T u||_q / ||u||_q, with 1/p + 1/q = 1.

    The search is in float32, unless the Jacobian is beyond its range. The winner is then measured by autograd in
    float64, so whatever the search assumes or rounds, the result is a lower bound.
    """
    q, example = DUAL[p], _jittered(copy_to(example, trace.device, torch.float64))
    for dtype in (torch.float32, torch.float64):
        search = _Jacobians(trace.function(dtype), example.to(dtype))
        if not search.y.requires_grad:  # as after a comparison
            return 0.0
        directions = _exact(search, p) if search.outputs <= _MAX_EXACT_OUTPUTS else _iterate(search, p)
        gains = lengths(search.pull(directions), q)[:, 0]
        del search
        if 1e-25 < gains.max() < 1e25:
            break
    u = directions.double() * one_hot(gains.nan_to_num().argmax(), len(gains))[:, None]
    pulled = _Jacobians(trace.function(torch.float64), example).pull(u)
    return (lengths(pulled.reshape(1, -1), q) / vector_norm(u, q)).nan_to_num().item()


def _jittered(x: Tensor) -> Tensor:
    """A point next to `x`. At a tie or a kink, as in an input of zeros, autograd can exceed every true slope."""
    noise = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(0)).to(x.device)
    return x + _JITTER * noise * x.where(x != 0, 1)


class _Jacobians:
    """Products with each sample's Jacobian. Vectors are the rows of a matrix."""

    def __init__(self, function: Callable[[Tensor], Tensor], x: Tensor) -> None:
        self.function, self.x = function, x.detach().requires_grad_()
        with differentiating():
            self.y = function(self.x)
        self.samples = len(x) if x.ndim > 1 and self.y.shape[:1] == x.shape[:1] else 1
        self.outputs = self.y.numel() // self.samples

    def pull(self, u: Tensor) -> Tensor:
        """J^T u."""
        (pulled,) = torch.autograd.grad(self.y, self.x, u.reshape(self.y.shape), retain_graph=True)
        return pulled.reshape(self.samples, -1)

    def push(self, v: Tensor) -> Tensor:
        """Roughly the direction of J v, by a finite difference: many operations have no second derivative."""
        step = 1e-3 * (self.x.abs().max().item() or 1.0) * v / v.abs().amax(1, keepdim=True)
        return (self.function(self.x + step.nan_to_num().reshape(self.x.shape)) - self.y).reshape(self.samples, -1)


def _exact(jacobians: _Jacobians, p: float) -> Tensor:
    """For each sample, the output direction that attains the norm of its explicit Jacobian."""
    basis = torch.eye(jacobians.outputs).to(jacobians.x)
    matrices = torch.stack([jacobians.pull(row.repeat(jacobians.samples, 1)) for row in basis], dim=1)
    matrices = matrices.nan_to_num(0, 0, 0).double()
    matrices = (matrices / matrices.abs().amax((1, 2), keepdim=True)).nan_to_num()
    if p == 2:
        return torch.linalg.eigh(matrices @ matrices.mT).eigenvectors[..., -1].to(basis)
    if p == 1:
        widest = vector_norm(matrices, 1, dim=1, keepdim=True).argmax(2, keepdim=True)
        return matrices.take_along_dim(widest, 2).squeeze(2).sign().to(basis)
    return basis[vector_norm(matrices, 1, dim=2).argmax(1)]


def _iterate(jacobians: _Jacobians, p: float) -> Tensor:
    """Boyd's power method for the p-norm, which finds a local maximum."""
    start = torch.randn(jacobians.samples, jacobians.outputs, generator=torch.Generator().manual_seed(0))
    u = best = steepest(start.to(jacobians.x), DUAL[p])
    record = u.new_zeros(len(u), 1)
    for _ in range(_ITERATIONS):
        pulled = jacobians.pull(u)
        gain = lengths(pulled, DUAL[p])
        best, record = u.where(gain > record, best), gain.fmax(record)
        u = steepest(jacobians.push(steepest(pulled, p)), DUAL[p])
    return best
