"""What a model is trained for: a loss, and the scores reported beside it."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor
from torchmetrics import MeanAbsoluteError, Metric, R2Score
from torchmetrics.classification import MulticlassAccuracy

from lipreg.checks import number


@dataclass(frozen=True)
class CrossEntropy:
    """Cross entropy of ``logits / temperature``, scored by accuracy."""

    temperature: float = 1.0

    def __post_init__(self) -> None:
        number("temperature", self.temperature)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point() and target.shape != output.shape:
            raise TypeError("The target is continuous, but the model classifies. Use num_classes=None or a Regressor.")
        return F.cross_entropy(output if self.temperature == 1 else output / self.temperature, target)

    def scores(self, output: Tensor) -> dict[str, Metric]:
        return {"accuracy": MulticlassAccuracy(output.shape[1], average="micro", validate_args=False)}

    def pair(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prediction and the truth as the scores expect them."""
        return output.argmax(1), target.argmax(1) if target.shape == output.shape else target


@dataclass(frozen=True)
class SquaredError:
    """Mean squared error, scored by R squared and the mean absolute error."""

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(*self.pair(output, target))

    def scores(self, output: Tensor) -> dict[str, Metric]:
        return {"r2": R2Score(), "mae": MeanAbsoluteError()}

    def pair(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Give both one shape: an ``(m, 1)`` output would broadcast against an ``(m,)`` target."""
        if output.numel() != target.numel():
            raise ValueError(f"The output has shape {tuple(output.shape)}, but the target {tuple(target.shape)}.")
        output = output if output.element_size() >= 4 else output.float()
        return output.reshape(target.shape), target.to(output.dtype)
