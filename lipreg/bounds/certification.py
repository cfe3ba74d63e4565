"""Radii within which a classifier's predictions cannot change."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from lipreg.bounds.inspection import inspecting, prepared
from lipreg.bounds.margins import Margins
from lipreg.bounds.network import Network
from lipreg.bounds.radii import Radii
from lipreg.bounds.trace import Trace, as_one_vector
from lipreg.feeding import Call
from lipreg.norms import Order, as_order


class Certificate(Radii):
    """For each sample, a radius within which no perturbation makes the prediction wrong."""

    quantity = "certified accuracy"


def certify(model: nn.Module, loader: Iterable[Sequence[Tensor]], p: Order) -> Certificate:
    """Find for each sample a radius within which no perturbation changes a correct prediction.

    With logits z and true class y the radius is min_j (z_y - z_j) / L_yj, where L_yj bounds the Lipschitz constant
    of z_y - z_j. The model is traced once for each shape of sample, runs in eval mode, and is left as it was found.

    Args:
        model: A classifier in float32 or float64. It returns one logit for each class, their softmax or log-softmax,
            or a single logit that is positive for class 1.
        loader: Batches of `(inputs, class indices)`.
        p: 1, 2 or "inf".

    Raises:
        ValueError: If the model cannot be traced, has an operation with no bound, or mixes the samples of a batch.

    Example:
        >>> model = nn.Linear(2, 2, bias=False)
        >>> model.weight.data = torch.tensor([[3.0, 0.0], [0.0, 4.0]])
        >>> certificate = certify(model, [(torch.eye(2), torch.tensor([0, 1]))], p=2)
        >>> certificate.radii, certificate.accuracy(0.7)
        (tensor([0.6000, 0.8000], dtype=torch.float64), 0.5)
    """
    p = as_order(p)
    by_shape: dict[torch.Size, Margins] = {}
    radii = []
    with inspecting(model):
        for batch in loader:
            if not isinstance(batch, Sequence) or len(batch) < 2:
                raise TypeError("certify needs a loader whose batches are (inputs, class indices).")
            x = prepared(model, Call((batch[0],), {})).input
            outputs = as_one_vector(model(x.clone()))
            if x.shape[1:] not in by_shape:
                by_shape[x.shape[1:]] = _margins(model, x, outputs, p)
            radii.append(_radii(by_shape[x.shape[1:]], outputs.reshape(len(x), -1), batch[1]))
    if not radii:
        raise ValueError("The loader gave no batches.")
    return Certificate(p, torch.cat(radii))


def _margins(model: nn.Module, x: Tensor, outputs: Tensor, p: float) -> Margins:
    """Trace the first sample alone, and check that the trace speaks for the whole batch."""
    trace = Trace(model, Call((x[:1],), {}))
    if trace.uses_half_precision:
        raise ValueError("Half precision can round a prediction over within its radius. Use `model.float()`.")
    margins, alone = Margins(Network.from_trace(trace), p), as_one_vector(model(x[:1].clone())).flatten()
    if outputs.squeeze().shape != alone.expand(len(x), -1).squeeze().shape:
        raise ValueError(f"certify needs one (batch, classes) tensor of logits, got shape {tuple(outputs.shape)}.")
    if (outputs.flatten()[: len(alone)] - alone).abs().max() > 1e-2 * outputs.abs().max():
        raise ValueError("The model's output for a sample depends on the rest of its batch, so it cannot be certified.")
    return margins


def _radii(margins: Margins, outputs: Tensor, targets: Tensor) -> Tensor:
    logits = margins.logits(outputs)
    samples, classes = logits.shape
    targets = torch.as_tensor(targets, device=logits.device).flatten()
    if len(targets) != samples or not torch.isin(targets.double(), torch.arange(classes).to(logits)).all():
        raise ValueError(f"certify needs one class index from 0 to {classes - 1} for each sample.")
    targets = targets.long()[:, None]
    gaps = (logits.gather(1, targets) - logits).scatter(1, targets, math.inf)
    correct = (gaps > 0).all(1) & logits.isfinite().all(1)
    radii = logits.new_zeros(samples)
    for label in targets[correct].unique().tolist():
        rows = correct & (targets[:, 0] == label)
        radii[rows] = (gaps[rows] / margins.bounds(label)).nan_to_num(0, math.inf).amin(1)
    return radii.cpu()
