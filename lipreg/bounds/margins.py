"""How fast the margin between two classes can shrink."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lipreg.bounds.balls import DUAL
from lipreg.bounds.classifier import LONE_PROBABILITY
from lipreg.bounds.network import ROUNDING, Network
from lipreg.bounds.steps import Groupwise, Input, LinearMap, Rearrangement, Step
from lipreg.bounds.trace import Trace, vectorizing

_MAX_SEPARATE_CLASSES = 32  # in l1, up to here each pair of classes gets its own backward pass
_MAX_HEADLESS_CLASSES = 2**13  # without a dense last layer, memory grows with the square of the number of classes
_MAX_ENTRIES = 2**25  # of a matrix that is kept: the bounds for all pairs of classes, or a linear model's Jacobian

Distances = Callable[[Tensor], Tensor]
"""Takes class indices, and returns for each such class i a row with a bound on z_i - z_j for every class j."""


class Margins:
    """Lipschitz bounds on each difference z_i - z_j of the logits of one sample.

    If the last layer is dense, with rows w, that difference is (w_i - w_j) . h, where h is the output of the body,
    the network before that layer. Bounding it directly is tighter than bounding the whole of z. A single logit z stands
    for the two classes (0, z).

    Attributes:
        sources: The nodes of the weights and further inputs on whose values the bounds depend.
        from_probabilities: Whether the model's output is a softmax, whose logarithm has the logits' differences.
    """

    def __init__(self, trace: Trace, p: float, further: Sequence[Tensor] | None = None) -> None:
        network = Network.from_trace(trace, further)
        if network.unsupported:
            raise ValueError(f"Cannot certify a model that has no bound for: {', '.join(network.unsupported)}.")
        last, outputs = network.output, network.output.shape.numel()
        if outputs == 1 and _is_probability(last):
            raise ValueError(LONE_PROBABILITY)
        self.sources, self.from_probabilities, logits = network.sources, False, trace.output
        if last.operation in ("softmax", "log_softmax") and _spans_everything(last) and last.node:
            self.from_probabilities = last.operation == "softmax"
            logits, last = last.node.all_input_nodes[0], last.inputs[0]

        rows, hidden = _head(last)
        start = network.steps[0]
        # An affine model is one dense layer, its Jacobian. That makes the bounds exact.
        if hidden is not start and Network(last).is_affine and outputs * start.shape.numel() <= _MAX_ENTRIES:
            with vectorizing():
                jacobian = torch.func.jacrev(trace.function(torch.float64, further, logits), chunk_size=32)
                rows, hidden = jacobian(start.full(0)).reshape(outputs, -1), start
        rows = pad(rows, (0, 0, 1, 0)) if outputs == 1 else rows
        self._options = _options(rows - rows.mean(0), Network(hidden), p)
        self._known = rows.new_full((len(rows),) * 2, math.nan) if len(rows) ** 2 <= _MAX_ENTRIES else None

    def bounds(self, labels: Tensor) -> Tensor:
        """For each label i and each class j, a bound on the Lipschitz constant of z_i - z_j."""
        if self._known is None:
            return self._tightest(labels)
        if len(new := labels[self._known[labels, 0].isnan()].unique()):
            self._known[new] = self._tightest(new)
        return self._known[labels]

    def _tightest(self, labels: Tensor) -> Tensor:
        options = torch.stack([option(labels) for option in self._options])
        return options.nan_to_num(math.inf, math.inf).amin(0) * ROUNDING


def _head(last: Step) -> tuple[Tensor, Step]:
    """The last dense layer's weight and its input. Without such a layer, the identity matrix and the logits."""
    outputs = last.shape.numel()
    if isinstance(last, LinearMap) and not last.operator.spatial_axes and len(last.weight) == outputs:
        return last.weight, last.inputs[0]
    if outputs > _MAX_HEADLESS_CLASSES:
        raise ValueError(
            f"To certify more than {_MAX_HEADLESS_CLASSES:,} classes, the model must end in a dense layer. "
            f"This one has {outputs:,} outputs, and ends in `{last.operation}`."
        )
    return torch.eye(outputs, dtype=torch.float64, device=last.device), last


def _options(rows: Tensor, body: Network, p: float) -> list[Distances]:
    """Several sound bounds on (w_i - w_j) . dh, for rows w and any change dh of the body's output."""
    if isinstance(body.output, Input):
        return [_between(rows, DUAL[p])]
    images = body.ellipsoid.image(rows)
    if p == 2:
        return [_between(images, 2)]
    # The l2 bound also serves the other norms, as ||dx||_2 <= ||dx||_1 and ||dx||_2 <= sqrt(n) ||dx||_inf. In a deep
    # network it is often the tighter one.
    if p == 1:
        return [_between(images, 2), _in_l1(rows, body)]
    return [_between(images * body.steps[0].shape.numel() ** 0.5, 2), _between(rows * body.box.flatten(), 1)]


def _in_l1(rows: Tensor, body: Network) -> Distances:
    def reach(sizes: Tensor) -> float:
        return body.weighted_l1(sizes.reshape(body.output.shape))

    if len(rows) <= _MAX_SEPARATE_CLASSES:
        return lambda labels: rows.new_tensor([list(map(reach, (row - rows).abs())) for row in rows[labels]])
    spread = rows.amax(0) - rows.amin(0)  # if |w_i - w_j| <= c * spread, then c * reach(spread) bounds that pair
    return _between((rows / spread).nan_to_num(0, 0, 0) * reach(spread), math.inf)


def _between(points: Tensor, q: float) -> Distances:
    """The distances between points in the q-norm."""
    if q != 2:
        return lambda labels: torch.cdist(points[labels], points, q)
    # |a - b|^2 = |a|^2 + |b|^2 - 2 a.b takes one matrix product, but cancels for nearby points. So the squares are
    # raised by the largest possible rounding error.
    unit = points.abs().max().clamp(min=torch.finfo(points.dtype).tiny)
    scaled = points / unit
    squares = scaled.square().sum(1) * (1 + 2 * (points.shape[1] + 2) * torch.finfo(points.dtype).eps)
    return lambda labels: unit * (squares[labels, None] + squares - 2 * scaled[labels] @ scaled.T).sqrt()


def _is_probability(output: Step) -> bool:
    """Whether a single output is a sigmoid, perhaps rescaled, or one entry of a sigmoid or a softmax."""
    ends = (step for step in (output, *output.inputs) if step.shape.numel() == 1 or isinstance(output, Rearrangement))
    return any(step.operation in ("sigmoid", "softmax") for step in ends)


def _spans_everything(step: Step) -> bool:
    """Whether a softmax runs over all of its entries at once."""
    return isinstance(step, Groupwise) and step.shape[step.axes[0]] == step.shape.numel()
