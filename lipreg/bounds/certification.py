"""Radii within which a classifier's predictions cannot change."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lipreg.bounds.classifier import (
    as_labels,
    as_scores,
    check_agreement,
    gaps_to_rivals,
    labelled_batches,
    largest_finite,
)
from lipreg.bounds.inspection import copy_to, inspecting
from lipreg.bounds.margins import Margins
from lipreg.bounds.radii import Radii
from lipreg.bounds.trace import Trace, further_inputs, vectorizing
from lipreg.feeding import Call, output_of
from lipreg.norms import Order, as_order

_CHUNK = 2**18  # entries of a tensor that are treated at a time, so that it stays in the cache


class Certificate(Radii):
    """For each sample, a radius within which no perturbation makes the prediction wrong."""

    quantity = "certified accuracy"


def certify(model: nn.Module, loader: Iterable[Any], p: Order, *, input_name: str | None = None) -> Certificate:
    """Find for each sample a radius within which no perturbation changes a correct prediction.

    With logits z and true class y the radius is min_j (z_y - z_j) / L_yj, where L_yj bounds the Lipschitz constant
    of z_y - z_j. The logits are computed in float64. The model is traced once for each shape of sample, runs in eval
    mode, and is left as it was found.

    Args:
        model: A classifier in float32 or float64. It returns one logit for each class, their softmax or log-softmax,
            or a single logit that is positive for class 1.
        loader: Batches of `(inputs, class indices)`, or mappings of arguments with `labels`.
        p: 1, 2 or "inf".
        input_name: Which of several inputs is perturbed, if their names and shapes do not tell. The rest stay fixed.

    Raises:
        ValueError: If the model cannot be traced, has an operation with no bound, or mixes the samples of a batch.

    Examples:
        >>> model = nn.Linear(2, 2, bias=False)
        >>> model.weight.data = torch.tensor([[3.0, 0.0], [0.0, 4.0]])
        >>> certificate = certify(model, [(torch.eye(2), torch.tensor([0, 1]))], p=2)
        >>> certificate.radii, certificate.accuracy(0.7)
        (tensor([0.6000, 0.8000], dtype=torch.float64), 0.5)
    """
    p = as_order(p)
    by_shape: dict[str, _Certifier] = {}
    radii = []
    with inspecting(model):
        for call, targets in labelled_batches(model, loader, input_name):
            sample = call.rows(slice(1))
            shapes = repr(sample.map(lambda tensor: torch.empty_like(tensor, device="meta")))
            if shapes not in by_shape:
                by_shape[shapes] = _Certifier(model, sample, p)
            radii.append(by_shape[shapes].radii(call, targets).cpu())
    return Certificate(p, torch.cat(radii))


class _Certifier:
    """Certifies batches by the trace of one sample, which gives both the logits and the bounds on their differences."""

    def __init__(self, model: nn.Module, sample: Call, p: float) -> None:
        self._model, self._p, self._trace = model, p, Trace(model, sample, output_of)
        if self._trace.uses_half_precision:
            raise ValueError("Half precision rounds enough to change a certified prediction. Use `model.float()`.")
        self._margins = Margins(self._trace, p)
        self._setting = self._setting_of(sample)
        # `_scale` is the largest output so far, against which rounding errors are judged. The first sample's outputs
        # may all be close to 0 by cancellation, so it starts from those for the negated sample.
        opposite = largest_finite(self._outputs(sample.with_input(-sample.input)))
        self._scale = max(opposite, torch.finfo(sample.input.dtype).tiny)

    def radii(self, call: Call, targets: Tensor) -> Tensor:
        """The radius of each sample."""
        logits = self._logits(call)
        labels = as_labels(targets, logits)
        radii = logits.new_zeros(len(logits))
        for group in self._groups(call, (logits.argmax(1) == labels) & logits.amax(1).isfinite()):
            for rows in labels.new_tensor(group).split(max(1, _CHUNK // logits.shape[1])):
                gaps = gaps_to_rivals(logits[rows], labels[rows])
                ratios = (gaps / self._margins.bounds(labels[rows])).nan_to_num(0, math.inf)
                radii[rows] = ratios.where(gaps.isfinite(), math.inf).amin(1)
        return radii

    def _logits(self, call: Call) -> Tensor:
        """The logits, up to a constant for each sample, checked against a run of the model itself.

        They come from the trace in float64, as the model's own arithmetic may be as coarse as TF32.
        """
        own = as_scores(output_of(call.map(torch.clone).run(self._model)), len(call.input))
        own, scores = copy_to(own, self._trace.device, torch.float64), as_scores(self._outputs(call), len(own))
        self._scale = max(self._scale, largest_finite(scores))
        check_agreement(scores, own, self._scale)
        # Where the model's own precision overflows, nothing is certified. A masked class is -inf in both precisions.
        scores = scores.where(own.isfinite() | (own == scores), math.nan)
        # Raising a probability that underflowed only shrinks the margin.
        return scores.clamp(min=torch.finfo(scores.dtype).tiny).log() if self._margins.from_probabilities else scores

    def _outputs(self, call: Call) -> Tensor:
        """The trace's result for each sample on its own, in float64."""

        def run(x: Tensor, *further: Tensor) -> Tensor:
            return self._trace.function(torch.float64, further)(x)

        x, further = copy_to(call.input, self._trace.device, torch.float64), further_inputs(call)
        if not further:
            chunk = max(1, _CHUNK // max(each.numel() for each in (x[0], *self._trace.results)))
            with vectorizing():
                return torch.vmap(self._trace.function(torch.float64), chunk_size=chunk)(x[:, None])
        axes = [0 if tensor.shape[:1] == x.shape[:1] else None for tensor in further]
        tensors = [tensor if axis is None else tensor[:, None] for tensor, axis in zip(further, axes, strict=True)]
        try:
            with vectorizing():
                return torch.vmap(run, (0, *axes))(x[:, None], *tensors)
        except RuntimeError:  # a further input may pass through any operation, and some have no batched form
            samples = (further_inputs(call.rows(slice(row, row + 1))) for row in range(len(x)))
            return torch.stack([run(row, *others) for row, others in zip(x.split(1), samples, strict=True)])

    def _groups(self, call: Call, wanted: Tensor) -> Iterator[list[int]]:
        """Yield the wanted rows in groups with the same `_setting_of`. Before each, set `_margins` to its bounds."""
        groups: dict[tuple[bytes, ...], list[int]] = {}
        for row in wanted.nonzero()[:, 0].tolist():
            groups.setdefault(self._setting and self._setting_of(call.rows(slice(row, row + 1))), []).append(row)
        for setting, rows in groups.items():
            if setting != self._setting:
                further = further_inputs(call.rows(slice(rows[0], rows[0] + 1)))
                self._margins, self._setting = Margins(self._trace, self._p, further), setting
            yield rows

    def _setting_of(self, sample: Call) -> tuple[bytes, ...]:
        """The values of those further inputs that change the model's slopes, as a mask or a gain does."""
        pairs = zip(self._trace.further, further_inputs(sample), strict=True)
        return tuple(tensor.cpu().numpy().tobytes() for node, tensor in pairs if node in self._margins.sources)
