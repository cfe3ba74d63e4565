"""How much tighter `lipschitz_bound` is than the product of layer norms, on networks trained on Fashion-MNIST."""

import argparse
import math
from collections.abc import Callable, Sequence
from itertools import islice

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from lipreg import NoisyDataModule, layer_norms, lipschitz_bound
from lipreg.models import MLP, PlainCNN, WideResNet
from lipreg.models.wide_resnet import ResidualBlock

SHAPE, CLASSES = (1, 28, 28), 10
# Each network, and its number of training steps.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "five-layer MLP": (lambda: MLP(SHAPE, CLASSES, hidden=(256,) * 4).network, 2000),
    "PlainCNN with BatchNorm": (lambda: PlainCNN(SHAPE, CLASSES, batch_norm=True).network, 200),
    "WRN-16-1": (lambda: WideResNet(SHAPE, CLASSES, depth=16, width=1).network, 200),
}


def product_of_norms(module: nn.Module, norms: dict[nn.Module, float]) -> float:
    """Gouk's bound: norms multiply along a path and add where two paths meet. Activations and pools count as 1."""
    if isinstance(module, ResidualBlock):
        activate, residual = product_of_norms(module.activate, norms), product_of_norms(module.residual, norms)
        return activate * residual + (1 if module.shortcut is None else activate * norms[module.shortcut])
    return norms.get(module, 1.0) * math.prod(product_of_norms(child, norms) for child in module.children())


def train(model: nn.Module, data: NoisyDataModule, steps: int) -> None:
    optimizer, loader = torch.optim.Adam(model.parameters(), fused=True), data.train_dataloader()
    for x, y in islice((batch for _ in range(steps) for batch in loader), steps):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()


def report(name: str, model: nn.Module, data: NoisyDataModule) -> None:
    with torch.no_grad():
        accuracy = torch.cat([model.eval()(x).argmax(1) == y for x, y in data.val_dataloader()]).float().mean()
    example = data.val[:16][0]
    for p in (1, 2, math.inf):
        norms = {model.get_submodule(layer): norm for layer, norm in layer_norms(model, p, example).items()}
        product, bound = product_of_norms(model, norms), lipschitz_bound(model, example, p)
        figures = f"{product:.3g} | {bound.upper:.3g} | {product / bound.upper:.3g}x | {bound.lower:.3g}"
        print(f"| {name} | {accuracy:.0%} | {p} | {figures} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tightness", description=__doc__)
    parser.add_argument("--data-dir", default="~/.cache/lipreg", help="where Fashion-MNIST is, or is downloaded to")
    data = NoisyDataModule("fashion_mnist", data_dir=parser.parse_args(argv).data_dir, max_eval_rows=2000)
    data.setup()
    print("| Network | Accuracy | p | Product of norms | `.upper` | Tighter by | `.lower` |\n" + "|---" * 7 + "|")
    for name, (build, steps) in NETWORKS.items():
        torch.manual_seed(0)
        model = build()
        train(model, data, steps)
        report(name, model, data)


if __name__ == "__main__":
    main()
