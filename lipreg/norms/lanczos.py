"""The warm estimate of l2 norms that projection, spectral normalization and the monitor share.

An estimate is never above the true norm. `refine` keeps it close while a weight moves; `converge` makes it accurate
whatever happened before. Neither reads a value back from the device, and both treat many layers in each call.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.utils.rnn import pad_sequence

from .operators import VectorOperator
from .precision import at_least_single, without_autocast

# From a random start, this many steps leave a norm 1% low with a chance below 3e-8 * sqrt(dimension), for any spectrum
# (the bound of Kuczynski and Wozniakowski).
_STEPS_TO_CONVERGE = 64
_ALONE = 2**16  # vectors this long gain nothing from sharing calls


@dataclass(eq=False)
class Estimate:
    """An operator's leading singular vectors, with ``u^T A v`` as its norm. Both are empty until first refined."""

    operator: VectorOperator
    u: Tensor
    v: Tensor

    @classmethod
    def start(cls, operator: VectorOperator, weight: Tensor) -> "Estimate":
        """A random start that is the same on every rank and leaves the global random state alone."""
        v = _noise(operator.input_dimension(weight), weight)
        return cls(operator, v.new_empty(0), v)

    def value(self, weight: Tensor) -> Tensor:
        """``u^T A v`` for the weight as it is now."""
        with without_autocast(weight):
            return self.u.dot(self.operator.apply(weight.to(self.v.dtype), self.v))


def refine(estimates: Sequence[Estimate], weights: Sequence[Tensor], steps: int) -> Tensor:
    """Advance each estimate by ``steps`` Lanczos steps, and return the norms. One step is one power iteration.

    The weights are detached, and share a device and a type.
    """
    batches = defaultdict(list)
    for index, estimate in enumerate(estimates):
        length = max(estimate.u.numel(), estimate.v.numel(), 2**12)  # vectors in a batch are padded to one length
        batches[length.bit_length() // 2 if length < _ALONE else -1 - index].append(index)
    with without_autocast(weights[0]):
        norms = [
            _lanczos([estimates[i] for i in batch], [weights[i] for i in batch], steps) for batch in batches.values()
        ]
    if len(norms) == 1:
        return norms[0]
    by_index = dict(zip((i for batch in batches.values() for i in batch), torch.cat(norms), strict=True))
    return torch.stack([by_index[index] for index in range(len(estimates))])


def converge(estimates: Sequence[Estimate], weights: Sequence[Tensor]) -> Tensor:
    """Like `refine`, to well within 1%. Noise is mixed in, as the old vector may miss a direction that has grown."""
    for estimate, weight in zip(estimates, weights, strict=True):
        mixed = estimate.v.nan_to_num() + _noise(len(estimate.v), weight) / 2
        estimate.v = mixed / vector_norm(mixed)
    return refine(estimates, weights, min(_STEPS_TO_CONVERGE, max(len(estimate.v) for estimate in estimates)))


def _noise(length: int, weight: Tensor) -> Tensor:
    noise = torch.randn(length, generator=torch.Generator().manual_seed(length), dtype=torch.float64, device="cpu")
    return (noise / vector_norm(noise)).to(at_least_single(weight.dtype)).to(weight.device)


def _lanczos(estimates: list[Estimate], weights: list[Tensor], steps: int) -> Tensor:
    """Run the iteration on ``A^T A``. Tensors are shaped (layers, steps, padded length)."""
    layers = [(e.operator, w.to(e.v.dtype), e.v.numel()) for e, w in zip(estimates, weights, strict=True)]
    vectors = [estimate.v for estimate in estimates]
    start = pad_sequence(vectors, batch_first=True).unsqueeze(1)
    basis = start.expand(-1, steps, -1).clone() if steps > 1 else start
    images, returns = [], []
    for step in range(1, steps + 1):
        outputs = [operator.apply(w, v) for (operator, w, _), v in zip(layers, vectors, strict=True)]
        inputs = [operator.adjoint(w, u) for (operator, w, _), u in zip(layers, outputs, strict=True)]
        images.append(pad_sequence(outputs, batch_first=True).unsqueeze(1))
        returns.append(pad_sequence(inputs, batch_first=True).unsqueeze(1))
        if step < steps:
            direction = basis[:, step : step + 1] = _orthonormal_part(returns[-1], basis[:, :step])
            vectors = [row[:length] for row, (*_, length) in zip(direction[:, 0].unbind(), layers, strict=True)]

    u, v = images[0], returns[0]
    if steps > 1:
        v = torch.cat(returns, 1)
        mix = _leading_eigenvector(basis.bmm(v.mT))
        u, v = mix.bmm(torch.cat(images, 1)), mix.bmm(v)
    u_length = vector_norm(u, dim=2, keepdim=True).clamp_min_(torch.finfo(u.dtype).tiny)
    v_length = vector_norm(v, dim=2, keepdim=True)
    u, v = u / u_length, torch.where(v_length > 0, v / v_length, start)  # a zero weight keeps its start vector
    for estimate, output, u_row, v_row in zip(estimates, outputs, u[:, 0].unbind(), v[:, 0].unbind(), strict=True):
        estimate.u, estimate.v = u_row[: output.numel()], v_row[: estimate.v.numel()]
    return (v_length / u_length).flatten()


def _orthonormal_part(vector: Tensor, basis: Tensor) -> Tensor:
    """The unit vector that extends the basis, or zero once the basis spans all there is.

    A second pass removes the first one's rounding errors. If those were most of the vector, nothing new was in it.
    """
    columns = basis.mT
    once = vector.baddbmm(vector.bmm(columns), basis, alpha=-1)
    twice = once.baddbmm(once.bmm(columns), basis, alpha=-1)
    length = vector_norm(twice, dim=2, keepdim=True)
    return twice / length.masked_fill_(length + length <= vector_norm(once, dim=2, keepdim=True), torch.inf)


def _leading_eigenvector(matrices: Tensor) -> Tensor:
    """Raise each matrix to the power 4096 and take its first row. Unlike ``eigh``, this never waits for the host."""
    for _ in range(3):
        size = vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min_(torch.finfo(matrices.dtype).tiny)
        matrices = (matrices / size).matrix_power(16)
    row = matrices[:, :1]
    return row / vector_norm(row, torch.inf, dim=2, keepdim=True).clamp_min_(torch.finfo(row.dtype).tiny)
