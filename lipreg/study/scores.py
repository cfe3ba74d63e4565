"""The scores by which methods are compared, and how those beyond clean accuracy are measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics.functional import r2_score
from torchmetrics.functional.classification import multiclass_calibration_error

from lipreg.bounds import attack
from lipreg.data import NoisyDataModule
from lipreg.data.batches import Samples
from lipreg.models.base import Architecture

ATTACKED_ROWS, ATTACK_STEPS = 500, 20  # few, as each step is a backward pass for each of three target classes
SPREAD_ROWS = 2_000


class Score(NamedTuple):
    """How to rank and show a score.

    Attributes:
        heading: Its name above a column.
        phrase: Its name in a sentence.
        is_share: Whether it runs from 0 to 1, and is shown in percent.
        sign: 1 if higher is better, -1 if lower is.
    """

    heading: str
    phrase: str
    is_share: bool = True
    sign: int = 1

    def show(self, value: float, sign: str = "") -> str:
        """Give the value as a table has it, or nothing for NaN.

        >>> SCORES["accuracy"].show(-2e-8, "+")
        '+0.00'
        """
        if math.isnan(value):
            return ""
        return f"{100 * value:{sign}z.2f}" if self.is_share else f"{value:{sign}z.4f}"


SCORES = {
    "accuracy": Score("Accuracy", "on accuracy"),
    "noisy_accuracy": Score("Under noise", "under test-time noise"),
    "attacked_accuracy": Score("Under attack", "under attack"),
    "calibration_error": Score("Calibration error", "on calibration", sign=-1),
    "r2": Score("R-squared", "on R-squared", is_share=False),
    "noisy_r2": Score("Under noise", "under test-time noise", is_share=False),
    "loss": Score("Loss", "on the loss", is_share=False, sign=-1),
}
"""By the names that ``runs.csv`` has after ``val_`` and ``test_``."""

FURTHER_SCORES = {"accuracy": ("noisy_accuracy", "attacked_accuracy", "calibration_error"), "r2": ("noisy_r2",)}
"""Those that can be measured beside the main score of classes, and of a continuous target."""


@dataclass(frozen=True)
class Scoring:
    """Measures the further scores. The attributes are those of `Study`."""

    select: str
    scores: Sequence[str]
    test_noise: float
    attack_radius: float

    def measure(self, model: Architecture, clean: NoisyDataModule, val_targets: Tensor) -> dict[str, float]:
        """Take each score on the test split, and ``select`` on the validation split too.

        Args:
            model: In eval mode.
            clean: The run's splits with no training noise, whose spread sets the strength of the perturbations.
            val_targets: The validation targets as the run knows them, which under label noise are not the true ones.
        """
        metrics = {f"test_{name}": self._measure(name, model, clean, clean.test, clean.test.y) for name in self.scores}
        if self.select in self.scores:
            metrics[f"val_{self.select}"] = self._measure(self.select, model, clean, clean.val, val_targets)
        return metrics

    def radius(self, clean: NoisyDataModule) -> float:
        """The attack's l2 radius, in the units of the model's input."""
        return self.attack_radius * _deviations(clean).norm().item()

    def _measure(self, name: str, model: Any, clean: NoisyDataModule, split: Samples, y: Tensor) -> float:
        size = clean.eval_batch_size or clean.batch_size
        rows = min(len(split), ATTACKED_ROWS) if name == "attacked_accuracy" else len(split)
        batches = (split[start : min(start + size, rows)][0] for start in range(0, rows, size))
        y = y[:rows]
        if name == "attacked_accuracy":
            loader = [
                (x.to(model.device, model.dtype), labels) for x, labels in zip(batches, y.split(size), strict=True)
            ]
            return attack(model, loader, 2, steps=ATTACK_STEPS, features=clean.numeric_features).accuracy(
                self.radius(clean)
            )
        if name.startswith("noisy"):
            # Every run of a seed gets the same noise, which lowers the variance of their paired differences.
            generator, scale = torch.Generator().manual_seed(clean.seed), self.test_noise * _deviations(clean)
            batches = (x + scale * torch.randn(x.shape, generator=generator) for x in batches)
        with torch.no_grad():
            outputs = torch.cat([model(x.to(model.device, model.dtype)).cpu() for x in batches])
        if name == "calibration_error":
            probabilities = (outputs / model.objective.temperature).softmax(1)
            return multiclass_calibration_error(probabilities, y, outputs.shape[1], validate_args=False).item()
        predicted, true = model.objective.pair(outputs, y)
        return (r2_score(predicted, true) if name == "noisy_r2" else (predicted == true).double().mean()).item()


def _deviations(clean: NoisyDataModule) -> Tensor:
    """Each feature's deviation over training rows, or zero for a category's."""
    x, _ = clean.train[:: math.ceil(len(clean.train) / SPREAD_ROWS)]
    return x.std(0, correction=0) * clean.numeric_features
