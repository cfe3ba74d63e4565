"""The nearest misclassified point that a gradient search finds for each sample."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from lipreg.bounds.balls import DUAL, lengths, projected, steepest
from lipreg.bounds.classifier import (
    LONE_PROBABILITY,
    as_labels,
    as_scores,
    check_agreement,
    gaps_to_rivals,
    labelled_batches,
    largest_finite,
)
from lipreg.bounds.inspection import differentiating, inspecting
from lipreg.bounds.radii import Radii
from lipreg.checks import whole_number
from lipreg.feeding import Call, output_of
from lipreg.norms import Order, as_order, at_least_single

_KEEP_VALUES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "ToCopy")  # autograd nodes
_BISECTIONS = 16
_ROUNDINGS = 8  # a rival must lead by this many rounding errors, so that it also leads in a batch of another size

# These are multiples of the perturbation's norm. They hold at the first step, and then decay on a cosine schedule.
_STRIDES = {1.0: 10.0, 2.0: 2.0, math.inf: 2.0}  # the length of a step, by norm
_RESIZE = 0.3  # the most by which the ball's radius changes, once the boundary has been crossed
_OVERSHOOT = 0.02  # how far beyond the boundary a step aims


@dataclass(frozen=True, repr=False, eq=False)
class Attack(Radii):
    """The distance from each sample to a point that the model gets wrong; infinite where none was found.

    Attributes:
        points: That point for each sample, on the CPU. It is the sample itself where the radius is 0 or infinite.
    """

    points: list[Tensor]
    quantity = "accuracy under attack"


def attack(
    model: nn.Module,
    loader: Iterable[Any],
    p: Order,
    *,
    steps: int = 100,
    rivals: int = 3,
    features: Tensor | None = None,
    input_name: str | None = None,
) -> Attack:
    """Search for the smallest perturbation of each sample that makes its prediction wrong.

    Every radius is the distance to a point on which the model was run and was wrong, so the true radius is at most
    that. Points may leave the range of the data. The model runs in eval mode, and is left as it was found.

    Args:
        model: A differentiable classifier. It returns one logit for each class, their softmax or log-softmax, or a
            single logit that is positive for class 1.
        loader: Batches of `(inputs, class indices)`, or mappings of arguments with `labels`.
        p: 1, 2 or "inf".
        steps: Gradient steps towards each rival class.
        rivals: How many classes to aim at: those whose boundaries look nearest, among the `steps` highest scores.
        features: A boolean mask that broadcasts to one sample. Only the features where it is true are perturbed.
        input_name: Which of several inputs is perturbed, if their names and shapes do not tell.

    Raises:
        ValueError: If the model has no gradient, is random in eval mode, or mixes the samples of a batch.

    Examples:
        >>> model = nn.Linear(2, 2, bias=False)
        >>> model.weight.data = torch.tensor([[3.0, 0.0], [0.0, 4.0]])
        >>> attack(model, [(torch.eye(2), torch.tensor([0, 1]))], p=2).radii
        tensor([0.6000, 0.8000], dtype=torch.float64)
    """
    p, steps, rivals = as_order(p), whole_number("steps", steps), whole_number("rivals", rivals)
    radii: list[Tensor] = []
    points: list[Tensor] = []
    with inspecting(model):
        for call, targets in labelled_batches(model, loader, input_name):
            search = _Search(_Classifier(model, call, features), targets, p)
            for rival in search.nearest_rivals(among=steps)[:rivals]:
                search.descend(rival, steps)
            search.bisect()
            start, end = call.input.cpu(), search.classifier.point(search.best).cpu()
            distances = vector_norm((end.double() - start.double()).reshape(len(start), -1), p, dim=1)
            radii.append(distances.where(search.record.cpu().isfinite()[:, 0], math.inf))
            points.extend(end)
    return Attack(p, torch.cat(radii), points)


class _Classifier:
    """A model's logits on one batch, as a function of the perturbations, which are the rows of a matrix."""

    def __init__(self, model: nn.Module, call: Call, features: Tensor | None) -> None:
        self._model, self._call, x = model, call, call.input
        # Autograd cannot save weights that were made in inference mode.
        state = chain(model.named_parameters(), model.named_buffers())
        self._copies = {name: tensor.clone() for name, tensor in state if tensor.is_inference()}
        self.rows = x.reshape(len(x), -1).to(at_least_single(x.dtype))
        self.movable = _as_mask(features, x)
        with differentiating():
            outputs = self._outputs(torch.zeros_like(self.rows, requires_grad=True))
        if outputs.grad_fn is None:
            raise ValueError("The model's output has no gradient. Does its `forward` detach it, or turn gradients off?")
        self._gives_probabilities = _ends_in(outputs, "Softmax")
        if outputs.numel() == len(x) and (self._gives_probabilities or _ends_in(outputs, "Sigmoid")):
            raise ValueError(LONE_PROBABILITY)
        self._check_independence()

    def point(self, delta: Tensor) -> Tensor:
        """The perturbed input, as the model gets it."""
        return (self.rows + delta * self.movable).reshape(self._call.input.shape).to(self._call.input.dtype)

    def logits(self, delta: Tensor) -> Tensor:
        """The logits at the perturbed input, up to a constant for each sample."""
        scores = as_scores(self._outputs(delta), len(delta)).to(delta.dtype)
        return scores.clamp(min=torch.finfo(delta.dtype).tiny).log() if self._gives_probabilities else scores

    def _check_independence(self) -> None:
        """A point must be wrong in any batch, so halving the other samples must not change the first one's logits."""
        delta = -self.rows / 2
        delta[0] = 0
        logits = self.logits(torch.zeros_like(delta))
        check_agreement(logits[0], self.logits(delta)[0], largest_finite(logits))

    def _outputs(self, delta: Tensor) -> Tensor:
        # The model gets copies, so it may work in place.
        call = self._call.with_input(self.point(delta)).map(torch.clone)
        if self._copies:
            return output_of(torch.func.functional_call(self._model, self._copies, call.args, dict(call.kwargs)))
        return output_of(call.run(self._model))


class _Search:
    """Keeps the shortest perturbation seen so far that makes each sample of a batch wrong.

    Attributes:
        best: These perturbations.
        record: Their norms, as a column; 0 for a sample that is already wrong, and infinite where none is known.
    """

    def __init__(self, classifier: _Classifier, targets: Tensor, p: float) -> None:
        self.classifier, self._p = classifier, p
        self.best = torch.zeros_like(classifier.rows)
        logits = classifier.logits(self.best)
        self._labels = as_labels(targets, logits)
        right = (logits.argmax(1) == self._labels) & ~logits.isnan().any(1)
        self.record = torch.zeros_like(self.best[:, :1]).masked_fill(right[:, None], math.inf)
        self._generator = torch.Generator().manual_seed(0)
        norms = lengths(classifier.rows, p)
        self._scale = norms.where(norms > 0, 1)  # limits the first step, as a gradient near 0 asks for a huge one
        self._rounding = _ROUNDINGS * torch.finfo(logits.dtype).eps
        # The lead by which a rival must win for a point to count as wrong. Only the two highest logits set it, as a
        # class may be masked with a huge negative number.
        self._slack = self._rounding * logits.topk(2).values.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)

    def nearest_rivals(self, among: int) -> Tensor:
        """Row k holds each sample's k-th nearest rival class, by the distance to its boundary in the linearized model.

        Only the `among` classes with the highest scores are ranked.
        """
        with differentiating():
            delta = torch.zeros_like(self.best, requires_grad=True)
            gaps = gaps_to_rivals(self.classifier.logits(delta), self._labels)
            gaps, classes = gaps.topk(min(among, gaps.shape[1] - 1), largest=False)
            distances, sums = [], []
            for gap in gaps.split(1, dim=1):
                gradient = _gradient(gap, delta)
                distances.append(gap.detach() / lengths(gradient, DUAL[self._p]))
                sums.append((gradient * self.classifier.rows).abs().sum(1, keepdim=True))
        # A logit that is a small difference of large terms has the rounding error of those terms.
        self._slack += self._rounding * torch.stack(sums).amax(0)
        return classes.gather(1, torch.cat(distances, 1).argsort(dim=1, stable=True)).T

    def descend(self, rival: Tensor, steps: int) -> None:
        """Projected gradient descent on the lead over one rival, in a ball whose radius follows the boundary."""
        p, delta = self._p, torch.zeros_like(self.best)
        crossed = torch.zeros_like(self.record, dtype=torch.bool)
        for step in range(steps + 1):
            gap, gradient = self._lead(delta, rival)
            crossed |= gap < 0
            pace = 0.01 + (1 + math.cos(math.pi * step / steps)) / 2
            size, slope = lengths(delta, p), lengths(gradient, DUAL[p])
            limit = (_RESIZE * pace * size).where(crossed, size.maximum(self._scale))
            # The radius moves to the linearized boundary, and a little beyond it.
            change = ((gap / slope).nan_to_num() + _OVERSHOOT * pace**2 * size).clamp(-limit, limit)
            gradient = gradient.where(slope > 0, self._noise())  # where the model is flat, any direction may lead out
            direction = steepest(gradient, p)
            if p == 1 and step:  # the steepest direction moves one feature only, and would hop between corners
                direction = steepest(gradient, 2) * (lengths(delta, 2) / size).nan_to_num(1)
            radius = size + change
            delta = projected(delta - (_STRIDES[p] * pace * radius + change.clamp(min=0)) * direction, radius, p)

    def bisect(self) -> None:
        """Move each best point towards its sample, for as long as it stays wrong."""
        end, low, high = self.best, torch.zeros_like(self.record), torch.ones_like(self.record)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            wrong = self._keep(middle * end, gaps_to_rivals(self.classifier.logits(middle * end), self._labels))
            low, high = low.where(wrong, middle), middle.where(wrong, high)

    def _lead(self, delta: Tensor, rival: Tensor) -> tuple[Tensor, Tensor]:
        """Run and `_keep` the perturbations. Return how far each rival is from winning, and the gradient of that."""
        with differentiating():
            variable = delta.detach().requires_grad_()
            gaps = gaps_to_rivals(self.classifier.logits(variable), self._labels)
            gap = gaps.gather(1, rival[:, None])
        self._keep(delta, gaps)
        return gap + 2 * self._slack, _gradient(gap, variable)

    def _noise(self) -> Tensor:
        return torch.randn(self.best.shape[1], generator=self._generator).to(self.best) * self.classifier.movable

    def _keep(self, delta: Tensor, gaps: Tensor) -> Tensor:
        """Update `best` and `record`, and return a column that tells where the model was wrong."""
        wrong, size = gaps.amin(1, keepdim=True) < -self._slack, lengths(delta, self._p)
        better = wrong & (size < self.record)
        self.best, self.record = delta.where(better, self.best), size.where(better, self.record)
        return wrong


def _gradient(column: Tensor, delta: Tensor) -> Tensor:
    (gradient,) = torch.autograd.grad(column, delta, torch.ones_like(column), retain_graph=True, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0)


def _as_mask(features: Tensor | None, x: Tensor) -> Tensor:
    mask = torch.as_tensor(True if features is None else features, device=x.device)
    fits = mask.ndim < x.ndim and all(n in (1, size) for n, size in zip(mask.shape[::-1], x.shape[::-1], strict=False))
    if mask.dtype != torch.bool or not fits:
        raise ValueError(
            f"features must be a boolean mask for samples of shape {tuple(x.shape[1:])}, "
            f"got {mask.dtype} of shape {tuple(mask.shape)}."
        )
    return mask.expand(x.shape[1:]).flatten()


def _ends_in(outputs: Tensor, function: str) -> bool:
    """Whether the last operation, apart from indexing and changes of shape or type, is this function."""
    node: Any = outputs.grad_fn
    while node.name().startswith(_KEEP_VALUES):
        node = node.next_functions[0][0]
    return node.name().startswith(function)
