"""The few kinds of step that every operation reduces to, and how much each can amplify a change of its input."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, fx
from torch.autograd.functional import vjp

from lipreg.bounds.ellipsoid import Ellipsoid
from lipreg.norms import Convolution, Dense
from lipreg.norms.arguments import Widths


class Step:
    """One operation on tensors that depend on the network's input, with the bounds that it obeys.

    Write dx for the change in a step's input and dy for the change in its result. Each subclass bounds dy by dx in
    `forward`, `backward` and `stretch`, one for each norm. All tensors are float64.

    Attributes:
        inputs: The steps whose results this one reads.
        node: The traced operation that it stands for.
        name: The dotted name of the module that ran the operation.
        operation: The operation's name in tables and messages.
    """

    def __init__(self, inputs: Sequence["Step"], like: "Tensor | Step") -> None:
        """`like` is any tensor or step with the result's shape and device."""
        self.inputs = list(inputs)
        self.shape: torch.Size = like.shape
        self.device: torch.device = like.device
        self.node: fx.Node | None = None
        self.name = self.operation = ""

    def forward(self, *changes: Tensor) -> Tensor:
        """For l-inf: from entrywise bounds on each |dx|, an entrywise bound on |dy|."""
        raise NotImplementedError

    def backward(self, weights: Tensor) -> tuple[Tensor, ...]:
        """For l1: weights v for each input, such that sum(weights |dy|) <= sum(v |dx|)."""
        raise NotImplementedError

    def stretch(self, *changes: Ellipsoid) -> Ellipsoid:
        """For l2: from a set that holds each dx, a set that holds dy."""
        raise NotImplementedError

    def radius(self, p: float, *radii: float) -> float:
        """A bound on ||dy||_p, from a bound on each ||dx||_p."""
        if p == 1:
            return sum(radius * peak(v) for radius, v in zip(radii, self.backward(self.full(1)), strict=True))
        if p == 2:
            return self.stretch(*map(Ellipsoid, radii)).radius
        return peak(self.forward(*(source.full(radius) for source, radius in zip(self.inputs, radii, strict=True))))

    def norm(self, p: float) -> float:
        """A bound on ||dy||_p when each input changes by at most 1."""
        return self.radius(p, *[1.0] * len(self.inputs))

    def full(self, value: float) -> Tensor:
        """A tensor of the result's shape that holds `value` everywhere."""
        return torch.full(self.shape, value, dtype=torch.float64, device=self.device)


class Input(Step):
    """The network's input."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        super().__init__([], torch.empty((), device=device).expand(shape))
        self.operation = "input"


class Unsupported(Step):
    """An operation with no rule."""

    def norm(self, p: float) -> float:
        return math.inf


class Activation(Step):
    """An entrywise function whose slopes lie between the least and the greatest of `slopes`."""

    def __init__(self, x: Step, *slopes: float) -> None:
        super().__init__([x], x)
        self.low, self.high = min(slopes), max(slopes)

    def forward(self, *changes: Tensor) -> Tensor:
        return changes[0] * max(-self.low, self.high)

    def backward(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (self.forward(weights),)

    def stretch(self, *changes: Ellipsoid) -> Ellipsoid:
        return changes[0].after_activation(self.low, self.high)


class Scale(Step):
    """An entrywise product with a constant, which broadcasts to the input's shape."""

    def __init__(self, x: Step, gain: Tensor | float) -> None:
        super().__init__([x], x)
        self.gain = torch.as_tensor(gain, dtype=torch.float64, device=self.device).expand(self.shape)

    def gain_along(self, axis: int) -> Tensor | None:
        """The gain as a vector, if it varies along no other axis."""
        lines = self.gain.movedim(axis, -1)
        first = lines[(0,) * (lines.ndim - 1)]
        return first if (lines == first).all() else None

    def forward(self, *changes: Tensor) -> Tensor:
        return changes[0] * self.gain.abs()

    def backward(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (self.forward(weights),)

    def stretch(self, *changes: Ellipsoid) -> Ellipsoid:
        (change,), norm = changes, peak(self.gain.abs())
        if (self.gain.abs() == norm).all() and change.axes is None:
            return Ellipsoid(change.radius * norm, gains=change.gains)
        if change.axes is not None and norm and (gain := self.gain_along(-1)) is not None:
            return Ellipsoid(change.radius * norm, change.axes * (gain / norm)[:, None])
        gains = self.gain.abs() / norm * (1 if change.gains is None else change.gains)
        return Ellipsoid(change.radius * norm, gains=gains if norm else None)


class Groupwise(Step):
    """A function of each group of entries along some axes, such as a sort or softmax, with known norms."""

    def __init__(self, x: Step, axes: Sequence[int], l1: float = 1.0, l2: float = 1.0, linf: float = 1.0) -> None:
        super().__init__([x], x)
        self.axes, self.l1, self.l2, self.linf = list(axes), l1, l2, linf

    def forward(self, *changes: Tensor) -> Tensor:
        return self.linf * changes[0].amax(self.axes, keepdim=True).expand(self.shape)

    def backward(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (self.l1 * weights.amax(self.axes, keepdim=True).expand(self.shape),)

    def stretch(self, *changes: Ellipsoid) -> Ellipsoid:
        return Ellipsoid(self.l2 * changes[0].radius)


class MaxPool(Step):
    """The maximum of each window.

    `windows` maps each pooled axis to two index vectors, (outputs, inputs): output `outputs[k]` covers `inputs[k]`.
    """

    def __init__(
        self, x: Step, like: Tensor, pool: Callable[[Tensor], Tensor], windows: dict[int, tuple[Tensor, Tensor]]
    ) -> None:
        super().__init__([x], like)
        self.pool, self.windows = pool, windows

    def forward(self, *changes: Tensor) -> Tensor:
        return self.pool(changes[0]).clamp(min=0)  # a window that covers only padding gives -inf

    def backward(self, weights: Tensor) -> tuple[Tensor, ...]:
        # The adjoint of a sum pool, as any entry of a window may be its maximum.
        for axis, (outputs, inputs) in self.windows.items():
            shape = list(weights.shape)
            shape[axis] = self.inputs[0].shape[axis]
            weights = weights.new_zeros(shape).index_add(axis, inputs, weights.index_select(axis, outputs))
        return (weights,)

    def stretch(self, *changes: Ellipsoid) -> Ellipsoid:
        # The l1 norm is the most windows that share an entry, so a squared change counts at most that often.
        return Ellipsoid(changes[0].radius * math.sqrt(self.norm(1)))


class Mixture(Step):
    """An affine map with matrix A, such as a sum or an average, bounded by |dy| <= |A| |dx|.

    `function` applies |A| or -|A|. Each entry of its result must be either linear in the inputs or a constant, such as
    a padding value. The constants are found by applying it to zeros, and count as no change.
    """

    def __init__(self, inputs: Sequence[Step], like: Tensor | Step, function: Callable[..., Tensor]) -> None:
        super().__init__(inputs, like)
        self.function = function

    def forward(self, *changes: Tensor) -> Tensor:
        return self._linear_part(*changes).abs()

    def backward(self, weights: Tensor) -> tuple[Tensor, ...]:
        return tuple(pulled.abs() for pulled in vjp(self.function, self._origin(), weights)[1])

    def stretch(self, *changes: Ellipsoid) -> Ellipsoid:
        # Schur's test bounds ||A||^2 by the largest column sum of |A| with each row weighted by its own sum. With the
        # inputs weighted by their radii, it adds the radii in a sum, and their squares in a concatenation.
        unit = max(change.radius for change in changes)
        if not 0 < unit < math.inf:
            return Ellipsoid(unit)
        radii = [change.radius / unit for change in changes]
        # An ellipsoid's gains g enter squared, by Cauchy-Schwarz: (sum a g u)^2 <= (sum a g^2) (sum a u^2).
        squares = [x.full(1) if c.gains is None else c.gains**2 for x, c in zip(self.inputs, changes, strict=True)]
        pulled = self.backward(self.forward(*(radius * each for radius, each in zip(radii, squares, strict=True))))
        return Ellipsoid(unit * math.sqrt(sum(radius * peak(v) for radius, v in zip(radii, pulled, strict=True))))

    def has_true_adjoint(self) -> bool:
        """Whether autograd, which `backward` uses, gives the adjoint: <A^T u, v> = <u, A v> for random u and v."""
        generator = torch.Generator().manual_seed(0)
        u, *vs = (torch.randn(x.shape, generator=generator).to(x.device).double() for x in (self, *self.inputs))
        terms, pulled = u * self._linear_part(*vs), vjp(self.function, self._origin(), u)[1]
        error = terms.sum() - sum((a * v).sum() for a, v in zip(pulled, vs, strict=True))
        return bool(error.abs() <= 1e-9 * terms.norm())

    def _linear_part(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors).where(self.function(*self._origin()) == 0, 0)

    def _origin(self) -> tuple[Tensor, ...]:
        return tuple(source.full(0) for source in self.inputs)


class Rearrangement(Mixture):
    """Moves, copies or drops entries. Consecutive ones are merged, so that splitting and joining has a bound of 1."""

    def stretch(self, *changes: Ellipsoid) -> Ellipsoid:
        if len(changes) == 1 and changes[0].gains is not None and self.norm(1) == 1:  # no entry is copied
            return Ellipsoid(changes[0].radius, gains=self.forward(changes[0].gains))
        return super().stretch(*changes)


class AnyOf(Step):
    """The worst of several steps on the same input, where the memory layout decides which of them torch runs."""

    def __init__(self, options: Sequence[Step]) -> None:
        super().__init__(options[0].inputs, options[0])
        self.options = options

    def forward(self, *changes: Tensor) -> Tensor:
        return torch.stack([option.forward(*changes) for option in self.options]).amax(0)

    def backward(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (torch.stack([option.backward(weights)[0] for option in self.options]).amax(0),)

    def stretch(self, *changes: Ellipsoid) -> Ellipsoid:
        return Ellipsoid(max(option.stretch(*changes).radius for option in self.options))


class Padding(Rearrangement):
    """Reflected, replicated or circular padding, with the amounts before and after each of the last axes.

    A convolution that follows makes one step with it, as their joint norm is below the product of the two norms.
    """

    def __init__(self, x: Step, like: Tensor, function: Callable[..., Tensor], widths: Widths, mode: str) -> None:
        super().__init__([x], like, function)
        self.widths, self.mode = widths, mode


class LinearMap(Step):
    """A dense layer or a convolution: `apply(x, weight)`, whose output channels lie along `axis`.

    If there is a `padding`, it runs before `apply`, and `operator` describes the two together.
    """

    def __init__(
        self,
        x: Step,
        like: Tensor,
        operator: Dense | Convolution,
        weight: Tensor,
        apply: Callable[[Tensor, Tensor], Tensor],
        axis: int,
        padding: Padding | None = None,
    ) -> None:
        super().__init__([x], like)
        self.operator, self.weight, self.apply, self.axis, self.padding = operator, weight, apply, axis, padding

    def forward(self, *changes: Tensor) -> Tensor:
        return self.apply(self.padding.function(*changes) if self.padding else changes[0], self.weight.abs())

    def backward(self, weights: Tensor) -> tuple[Tensor, ...]:
        return (vjp(self.forward, self.inputs[0].full(0), weights)[1],)

    def stretch(self, *changes: Ellipsoid) -> Ellipsoid:
        if self.operator.spatial_axes:
            return Ellipsoid(changes[0].radius * self._l2_norm)
        return changes[0].after_dense(self.weight, self._l2_norm)

    def norm(self, p: float) -> float:
        return self._l2_norm if p == 2 else self.operator.norm(self.weight, p).item()

    @cached_property
    def _l2_norm(self) -> float:
        return self.operator.norm(self.weight, 2).item()


def peak(values: Tensor) -> float:
    """The largest of some bounds. NaN, which comes from an overflowed bound times 0, counts as infinity."""
    top = values.max().item() if values.numel() else 0.0
    return math.inf if math.isnan(top) else top
