"""How far the true l2 norms stray from their bounds between settlings, on scikit-learn's digits, with Adam."""

import argparse
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, svds
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

from lipreg.constraints import Constraint, normalize_spectrum, project_after_step


class Transformer(nn.Module):
    """Reads an image as eight tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(8, width), nn.Linear(8 * width, 10)
        self.block = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.block(self.embed(x[:, 0])).flatten(1))


def mlp(width: int) -> nn.Module:
    hidden = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


def cnn(width: int) -> nn.Module:
    first, second = nn.Conv2d(1, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(64 * width, 10))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "MLP": partial(mlp, 256),
    "CNN": partial(cnn, 16),
    "transformer": partial(Transformer, 96),
}
METHODS: dict[str, Callable[..., Constraint]] = {
    "rescale": partial(project_after_step, bound=1.5, p=2),
    "clip": partial(project_after_step, bound=1.5, p=2, method="clip"),
    "spectral": partial(normalize_spectrum, scale=1.5),
}


def true_norms(model: nn.Module) -> Iterator[float]:
    """By torch's eigenvalues, and for convolutions by ARPACK on torch's own layers."""
    for name, parameter in model.named_parameters():
        for weight in parameter.detach().chunk(3 if "in_proj" in name else 1):
            if weight.ndim == 2:
                yield (
                    torch.linalg.eigvalsh(min(weight, weight.T, key=len) @ min(weight, weight.T, key=len).T)[-1].item()
                    ** 0.5
                )
            elif weight.ndim == 4:
                yield _convolution_norm(weight)


def _convolution_norm(weight: Tensor) -> float:
    def through(convolve: Callable[..., Tensor], vector: np.ndarray) -> np.ndarray:
        return convolve(torch.tensor(vector).to(weight).view(1, -1, 8, 8), weight, padding=1).flatten().numpy()

    shape = 64 * weight.shape[0], 64 * weight.shape[1]
    operator = LinearOperator(shape, partial(through, F.conv2d), partial(through, F.conv_transpose2d), dtype=np.float32)
    return float(svds(operator, 1, tol=3e-2, return_singular_vectors=False, random_state=0)[0])


def errors(model: nn.Module, method: str, rate: Callable[[int], float], steps: int) -> Tensor:
    """After each step and then after settling, the worst layer's error. A projection's counts only above the bound."""
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images).float().view(-1, 1, 8, 8) / 8 - 1, torch.tensor(labels)
    optimizer, worst = torch.optim.Adam(model.parameters(), fused=True), []

    def measure() -> None:
        excess = torch.tensor(list(true_norms(model))) / 1.5 - 1
        worst.append(excess.abs().max() if method == "spectral" else excess.max().clamp_min(0))

    with METHODS[method](model, optimizer):
        for step in range(steps):
            optimizer.param_groups[0]["lr"], rows = rate(step), torch.randint(len(x), (64,))
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            measure()
    measure()
    return torch.stack(worst)


RATES: dict[str, Callable[[int], float]] = {
    "0.001": lambda step: 0.001,
    "0.005": lambda step: 0.005,
    "0.02": lambda step: 0.02,
    "warm-up to 0.02": lambda step: 0.02 * min(1, (step + 1) / 200),
    "restart at 0.005": lambda step: 0.0025 * (1 + math.cos(math.pi * (step % 240) / 240)),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lag", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="run the rows whose 'model method rate' this regex finds"
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    print("| Model | Method | Rate | Steps within 5% | Worst | Settled |\n|---|---|---|---|---|---|")
    for model, method, rate in product(MODELS, METHODS, RATES):
        if re.search(options.pattern, f"{model} {method} {rate}"):
            torch.manual_seed(options.seed)
            found = errors(MODELS[model](), method, RATES[rate], options.steps)
            within = (found[:-1] <= 0.05).double().mean()
            print(f"| {model} | {method} | {rate} | {within:.1%} | {found.max():.1%} | {found[-1]:.2%} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
