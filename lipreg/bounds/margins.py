"""How fast the margin between two classes can shrink."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lipreg.bounds.network import ROUNDING, Network
from lipreg.bounds.steps import Groupwise, LinearMap, Step
from lipreg.norms import Dense

_MAX_SEPARATE_CLASSES = 32  # in l1 each pair costs a backward pass; with more classes, a class's rivals share one


class Margins:
    """Lipschitz bounds on each difference z_i - z_j of the logits of one sample.

    If the last layer is dense, with rows w, that difference is (w_i - w_j) . h of the features h. Bounding it directly
    is tighter than bounding the whole of z. A single logit z stands for the two classes (0, z).
    """

    def __init__(self, network: Network, p: float) -> None:
        if network.unsupported:
            raise ValueError(f"Cannot certify a model that has no bound for: {', '.join(network.unsupported)}.")
        last, outputs = network.output, network.output.shape.numel()
        if outputs == 1 and any(
            step.operation == "sigmoid" for step in (last, *last.inputs) if step.shape.numel() == 1
        ):
            raise ValueError("A model with one output is read as a logit. Certify it without its final sigmoid.")
        # A final softmax keeps the order of the logits, and their differences can be read back from it.
        self._probabilities = False
        if last.operation in ("softmax", "log_softmax") and _spans_everything(last):
            self._probabilities, last = last.operation == "softmax", last.inputs[0]
        if isinstance(last, LinearMap) and isinstance(last.operator, Dense) and len(last.weight) == outputs:
            self._rows, last = last.weight, last.inputs[0]
        else:
            self._rows = torch.eye(outputs, dtype=torch.float64, device=last.device)
        if outputs == 1:
            self._rows = pad(self._rows, (0, 0, 1, 0))
        self._features, self._p = Network(last), p
        self._bounds: dict[int, Tensor] = {}

    def logits(self, outputs: Tensor) -> Tensor:
        """The model's outputs as float64 logits, up to a constant for each sample."""
        if self._probabilities:  # raising a probability that underflowed only shrinks the margin
            return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).double().log()
        return pad(outputs.double(), (len(self._rows) - outputs.shape[1], 0))

    def bounds(self, i: int) -> Tensor:
        """For each class j, a bound on the Lipschitz constant of z_i - z_j."""
        if i not in self._bounds:
            self._bounds[i] = self._reach(self._rows[i] - self._rows) * ROUNDING
        return self._bounds[i]

    def _reach(self, directions: Tensor) -> Tensor:
        in_l2, sizes = self._features.ellipsoid.reach(directions), directions.abs()
        if self._p == 2:
            return in_l2
        # The l2 ball holds the l1 ball, and the l-inf ball once widened. In a deep network that is often tighter.
        if self._p == 1:
            groups = sizes.split(1 if len(sizes) <= _MAX_SEPARATE_CLASSES else len(sizes))
            return torch.cat([self._l1_reach(group) for group in groups]).fmin(in_l2)
        inputs = self._features.steps[0].shape.numel()
        return (sizes @ self._features.box.flatten()).fmin(inputs**0.5 * in_l2)

    def _l1_reach(self, sizes: Tensor) -> Tensor:
        """One backward pass bounds the rows' envelope, and each row is at most a fraction of that."""
        envelope = sizes.amax(0)
        bound = self._features.weighted_l1(envelope.reshape(self._features.output.shape))
        return bound * (sizes / envelope).nan_to_num().amax(1)


def _spans_everything(step: Step) -> bool:
    return isinstance(step, Groupwise) and step.shape[step.axes[0]] == step.shape.numel()
