"""Accuracy and robustness under the Jacobian penalty, applied in every update or in every fourth.

A 256-256 MLP learns 5,000 MNIST images with pixels in [0, 1]. Nothing is tuned: every run has the same settings.
"""

import argparse
import logging
import statistics
import warnings
from collections.abc import Sequence

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from lipreg import NoisyDataModule
from lipreg.bounds import attack
from lipreg.models import MLP, TrainingOptions

NOISE = 0.5
RADIUS = 1.0
METHODS: dict[str, TrainingOptions] = {
    "None": {},
    "Jacobian 0.01": {"jacobian_weight": 0.01},
    "Jacobian 0.01, every fourth update": {"jacobian_weight": 0.01, "jacobian_every_n_steps": 4},
}
COLUMNS = ("Clean, %", f"Gaussian noise {NOISE}, %", f"l2 attack of {RADIUS}, %")


def run(data: NoisyDataModule, options: TrainingOptions, seed: int, epochs: int) -> list[float]:
    """Train one model, and return a figure for each of the `COLUMNS`."""
    torch.manual_seed(seed)
    model = MLP(data.input_shape, data.num_classes, **options)
    (train_x, train_y), (x, y) = data.train[:], data.test[:]
    least, most = train_x.aminmax()
    train_x, x = ((images - least) / (most - least) for images in (train_x, x))
    loader = DataLoader(TensorDataset(train_x, train_y), batch_size=128, shuffle=True)
    L.Trainer(accelerator="cpu", max_epochs=epochs, limit_val_batches=0, barebones=True).fit(model, loader)
    noisy = x + NOISE * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))
    accuracies = [(model(images).argmax(1) == y).float().mean().item() for images in (x, noisy)]
    batches = zip(x.split(500), y.split(500), strict=True)
    accuracies.append(attack(model, batches, p=2, steps=20).accuracy(RADIUS))
    return [100 * accuracy for accuracy in accuracies]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jacobian", description=__doc__)
    parser.add_argument("--data", default="mnist", help="a named data set")
    parser.add_argument("--data-dir", default="~/.cache/lipreg")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args(arguments)
    source = NoisyDataModule(options.data, max_train_rows=5000, standardize=False, data_dir=options.data_dir)
    seeded = [source.variant(noise=0.0, seed=seed) for seed in range(options.seeds)]

    print(f"Mean (least to most) of {options.seeds} seeds, on {len(seeded[0].test)} test samples\n")
    print(f"| Method | {' | '.join(COLUMNS)} |\n|---{'|---' * len(COLUMNS)}|")
    for name, settings in METHODS.items():
        runs = [run(data, settings, seed, options.epochs) for seed, data in enumerate(seeded)]
        cells = (f"{statistics.mean(v):.1f} ({min(v):.1f} to {max(v):.1f})" for v in zip(*runs, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
