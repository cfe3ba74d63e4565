"""The iterative estimate of l2 norms that the constraints and the monitor share.

An estimate is never above the true norm. `refine` keeps it close while a weight moves; `converge` makes it accurate
whatever happened before. Neither reads a value back from the device, and both treat many layers in each call.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from lipreg.internals.torch import foreach_copy_

from .kernels import inner_product, largest_entry
from .operators import VectorOperator
from .precision import at_least_single, without_autocast

# From a random start, this many steps leave a norm 1% low with a chance below 3e-8 * sqrt(dimension), for any spectrum
# (the bound of Kuczynski and Wozniakowski).
_STEPS_TO_CONVERGE = 64
_ALONE = 2**16  # vectors this long gain nothing from batching


class Estimate:
    """An operator's leading singular vectors, with ``u^T A v`` as its norm.

    Its tensors are only ever changed in place, so that a CUDA graph which has captured a step keeps working on them.
    """

    def __init__(self, operator: VectorOperator, u: Tensor, v: Tensor) -> None:
        self.operator, self.u, self.v = operator, u, v
        self._direction: Tensor | None = None
        self._direction_is_current = False

    @classmethod
    def start(cls, operator: VectorOperator, weight: Tensor) -> "Estimate":
        """A random start that is the same on every rank and leaves the global random state alone."""
        v = noise(operator.input_dimension(weight), weight).clone()
        return cls(operator, v.new_zeros(operator.output_dimension(weight)), v)

    def value(self, weight: Tensor) -> Tensor:
        """``u^T A v`` for the weight as it is now, in one pass over it."""
        with without_autocast(weight):
            weight = weight.to(self.v.dtype)
            if self.operator.spatial_axes:
                return inner_product(self.direction(weight), weight)
            return self.u.dot(self.operator.apply(weight, self.v))

    def direction(self, weight: Tensor) -> Tensor:
        """The gradient of ``u^T A v`` with respect to the weight. It is kept until the vectors move."""
        if self._direction is None:
            self._direction = torch.empty_like(weight, dtype=self.v.dtype)
        if not self._direction_is_current:
            with without_autocast(weight):
                self.operator.add_outer_(self._direction.zero_(), self.u, self.v)
            self._direction_is_current = True
        return self._direction

    def add_direction_(self, target: Tensor, amount: Tensor, alpha: float) -> None:
        """Add ``alpha * amount`` times `direction` to the target. For a matrix, that is never formed."""
        if self.operator.spatial_axes:
            target.addcmul_(self.direction(target), amount, value=alpha)
        else:
            self.operator.add_outer_(target, (self.u * amount).to(target.dtype), self.v.to(target.dtype), alpha)

    def mark_moved(self) -> None:
        """Call this after writing to the vectors."""
        self._direction_is_current = False


def refine(estimates: Sequence[Estimate], weights: Sequence[Tensor], steps: int, start_noise: float = 0) -> Tensor:
    """Advance each estimate by ``steps`` Lanczos steps, and return the norms. One step is one power iteration.

    Args:
        weights: Detached, and all of one device and type.
        start_noise: The norm of the noise to add to the start vector, which may lack a direction that has grown since.
    """
    batches: dict[object, list[int]] = defaultdict(list)
    for index, estimate in enumerate(estimates):
        # A batch is padded to one length, so its vectors' lengths must lie within a factor of four, or be short.
        length = max(estimate.u.numel(), estimate.v.numel(), 2**12)
        batches[length.bit_length() // 2 if length < _ALONE else estimate].append(index)
    with without_autocast(weights[0]):
        norms = [
            _lanczos([estimates[i] for i in batch], [weights[i] for i in batch], steps, start_noise)
            for batch in batches.values()
        ]
    if len(norms) == 1:
        return norms[0]
    by_index = dict(zip((i for batch in batches.values() for i in batch), torch.cat(norms), strict=True))
    return torch.stack([by_index[index] for index in range(len(estimates))])


def converge(estimates: Sequence[Estimate], weights: Sequence[Tensor]) -> Tensor:
    """Like `refine`, to well within 1%."""
    most_useful = max(min(len(estimate.v), len(estimate.u) + 1) for estimate in estimates)
    return refine(estimates, weights, min(_STEPS_TO_CONVERGE, most_useful), start_noise=0.5)


def estimate_l2(operators: Sequence[Any], weights: Sequence[Tensor], steps: int = 32) -> list[Tensor]:
    """Each l2 norm from a fixed start, so that it depends on the weights alone.

    A diagonal's is exact, and a convolution of unknown input size gets the upper bound that holds for every size.
    """
    norms, groups = {}, defaultdict(list)
    for index, (operator, weight) in enumerate(zip(operators, weights, strict=True)):
        if operator.is_diagonal or operator.lacks_size:
            norms[index] = operator.norm(weight, 2)
        else:
            groups[weight.device, weight.dtype].append(index)
    for indices in groups.values():
        estimates = [Estimate.start(operators[i].capped(), weights[i]) for i in indices]
        norms.update(zip(indices, refine(estimates, [weights[i] for i in indices], steps), strict=True))
    return [norms[index] for index in range(len(operators))]


def noise(length: int, weight: Tensor) -> Tensor:
    """A random unit vector for work on this weight. It depends on the length alone, and must not be written to."""
    return _noise(length, at_least_single(weight.dtype), weight.device)


@lru_cache(maxsize=128)
def _noise(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        vector = torch.randn(length, generator=torch.Generator().manual_seed(length), dtype=torch.float64, device="cpu")
        return (vector / vector_norm(vector)).to(dtype).to(device)


def _lanczos(estimates: list[Estimate], weights: list[Tensor], steps: int, start_noise: float) -> Tensor:
    """Run the iteration on ``A^T A / scale^2``. Tensors are shaped (layers, steps, padded length).

    The scale is the size of the first product, so that no square overflows or underflows, whatever the weight's size.
    """
    layers = [(e.operator, e.operator.laid_out(w.to(e.v.dtype))) for e, w in zip(estimates, weights, strict=True)]
    us, vs = [estimate.u for estimate in estimates], [estimate.v for estimate in estimates]
    basis = vs[0].new_zeros(len(vs), steps, max(map(len, vs)))
    images, returns = vs[0].new_zeros(len(us), steps, max(map(len, us))), torch.zeros_like(basis)
    basis_rows, image_rows, return_rows = _rows(basis, vs), _rows(images, us), _rows(returns, vs)

    start = basis[:, :1]
    foreach_copy_(basis_rows[0], vs)
    if start_noise:
        foreach_copy_(return_rows[0], [noise(len(v), v) for v in vs])
        start.nan_to_num_().add_(returns[:, :1], alpha=start_noise).div_(vector_norm(start, dim=2, keepdim=True))
    for step, (image, returned) in enumerate(zip(images.split(1, 1), returns.split(1, 1), strict=True)):
        foreach_copy_(image_rows[step], [op.apply(w, v) for (op, w), v in zip(layers, basis_rows[step], strict=True)])
        if not step:
            scale = largest_entry(image, (1, 2))
        image.div_(scale)
        backs = [op.adjoint(w, u) for (op, w), u in zip(layers, image_rows[step], strict=True)]
        foreach_copy_(return_rows[step], backs)
        returned.div_(scale)
        if step + 1 < steps:
            _extend(basis[:, : step + 1], returned, out=basis[:, step + 1 : step + 2])

    u, v = images, returns
    if steps > 1:
        mix = _leading_eigenvector(basis.bmm(returns.mT))
        u, v = mix.bmm(images), mix.bmm(returns)
    u_length = vector_norm(u, dim=2, keepdim=True).clamp_min_(torch.finfo(u.dtype).tiny)
    v_length = vector_norm(v, dim=2, keepdim=True)
    u, v = u / u_length, torch.where(v_length > 0, v / v_length, start)  # a zero weight keeps its start vector
    foreach_copy_(us + vs, [*_rows(u, us)[0], *_rows(v, vs)[0]])
    for estimate in estimates:
        estimate.mark_moved()
    return (v_length / u_length * scale).flatten()


def _rows(padded: Tensor, vectors: list[Tensor]) -> list[tuple[Tensor, ...]]:
    """For each step, a view of each layer's row without its padding."""
    return list(zip(*(rows[:, : len(v)].unbind() for rows, v in zip(padded, vectors, strict=True)), strict=True))


def _extend(basis: Tensor, vector: Tensor, out: Tensor) -> None:
    """Orthonormalize the vector against the basis, by Gram-Schmidt. The result is zero if the iteration breaks down.

    A second pass removes the first one's rounding errors. If it halves the vector, that lay in the basis's span.
    """
    columns = basis.mT
    once = vector.baddbmm(vector.bmm(columns), basis, alpha=-1)
    twice = once.baddbmm(once.bmm(columns), basis, alpha=-1)
    length = vector_norm(twice, dim=2, keepdim=True)
    torch.div(twice, length.masked_fill_(length + length <= vector_norm(once, dim=2, keepdim=True), torch.inf), out=out)


def _leading_eigenvector(matrices: Tensor) -> Tensor:
    """Raise each matrix to the power 4096 and take its first row. Unlike ``eigh``, this never waits for the host."""
    for _ in range(3):
        size = vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min_(torch.finfo(matrices.dtype).tiny)
        matrices = (matrices / size).matrix_power(16)
    row = matrices[:, :1]
    return row / largest_entry(row, (1, 2))
