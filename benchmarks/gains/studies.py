"""Robustness, and wrong labels: a 256-256 MLP on 5,000 MNIST images. Each method has four settings."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from lipreg.models import MLP
from lipreg.study import Study, dropout, early_stopping, penalty, projection, spectral_normalization, vary


class InputNoise(nn.Module):
    """Adds fresh Gaussian noise to each training batch."""

    def __init__(self, deviation: float) -> None:
        super().__init__()
        self.deviation = deviation

    def forward(self, x: Tensor) -> Tensor:
        return x + self.deviation * torch.randn_like(x) if self.training and self.deviation else x


def network(input_shape: Sequence[int], num_classes: int, input_noise: float = 0.0, dropout: float = 0.0) -> nn.Module:
    return nn.Sequential(InputNoise(input_noise), MLP(input_shape, num_classes, dropout=dropout).network)


_RATES = vary("Tuned rate", "lr", 3e-4, 1e-3, 3e-3, 1e-2)
_NOISE = vary("Training with noise", "input_noise", 0.5, 1.0, 1.5, 2.0)  # pixels run from -1 to 1
_OURS = (
    penalty("jacobian", 0.01, 0.03, 0.1, 0.3),
    spectral_normalization(1.0, 1.5, 2.0, 3.0),
    projection(2, bounds=(1.0, 1.5, 2.0, 3.0), method="clip").named("Clipping l2"),
)

ROBUSTNESS = Study(
    "mnist",
    data_args={"max_train_rows": 5_000},
    model=network,
    methods=[_RATES + early_stopping(), _NOISE, *_OURS],
    seeds=3,
    title="Gains: robustness",
    select="attacked_accuracy",
    scores=("noisy_accuracy", "attacked_accuracy"),
    test_noise=2.0,
    attack_radius=0.138,  # an l2 radius of 1 for pixels from 0 to 1
)
WRONG_LABELS = replace(
    ROBUSTNESS,
    data_args={**ROBUSTNESS.data_args, "noise_kind": "label"},
    methods=[method + early_stopping() for method in (_RATES, _NOISE, dropout(0.2, 0.35, 0.5, 0.65), *_OURS)],
    noise=(0.4,),
    title="Gains: wrong labels",
    select=None,
    scores=(),
)
