"""Checks on timm's pretrained ResNet-18, which is downloaded on first use.

``norms`` compares each convolution's l2 bound with a converged estimate. ``fine-tune`` trains under relative bounds.
"""

import argparse
import statistics

import lightning as L
import numpy as np
import timm
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lipreg import LipschitzProjection, NoisyDataModule, layer_norms
from lipreg.layers import find_layers, sized_operators
from lipreg.models import Classifier
from lipreg.norms import Convolution

MODEL = "resnet18.a1_in1k"


def lower_estimate(layer: nn.Module, shape: tuple[int, ...]) -> float:
    """The l2 norm of a layer with no bias, by ARPACK and autograd: it shares no code with lipreg."""

    def gram(vector: np.ndarray) -> np.ndarray:
        x = torch.tensor(vector, dtype=torch.float32).view(1, *shape).requires_grad_()
        y = layer(x)
        return torch.autograd.grad(y, x, y)[0].flatten().numpy()

    side = int(np.prod(shape))
    return float(eigsh(LinearOperator((side, side), gram, dtype="float32"), 1, tol=1e-4)[0][0]) ** 0.5


def norms() -> None:
    model, x = timm.create_model(MODEL, pretrained=True), torch.zeros(1, 3, 224, 224)
    bounds, layers, excess = layer_norms(model, 2, x), find_layers(model, "Conv2d"), []
    for layer, operator in zip(layers, sized_operators(model, layers, x), strict=True):
        assert isinstance(operator, Convolution)
        shape = (layer.weight.shape[1], *(operator.size or ()))
        excess.append(bounds[layer.name] / lower_estimate(layer.module, shape) - 1)
        print(f"{layer.name:22} {bounds[layer.name]:8.3f} {excess[-1]:+.2%}")
    print(f"above the estimate: median {statistics.median(excess):.1%}, worst {max(excess):.1%}")


def fine_tune(source: str, data_dir: str) -> None:
    data = NoisyDataModule(source, data_dir=data_dir, max_train_rows=2560)
    data.prepare_data()
    data.setup("fit")
    train, val = (
        TensorDataset(nn.functional.interpolate(x, 64, mode="bilinear"), y) for x, y in (data.train[:], data.val[:500])
    )
    for p in (None, 1, 2, "inf"):
        torch.manual_seed(0)
        model = Classifier(timm.create_model(MODEL, pretrained=True, num_classes=data.num_classes))
        trainer = L.Trainer(
            max_epochs=2,
            callbacks=[LipschitzProjection(1.0, p, relative=True)] if p else [],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(val, 100))
        print(f"p={p}: validation accuracy {trainer.callback_metrics['val/accuracy']:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("check", choices=["norms", "fine-tune"])
    parser.add_argument("--source", default="cifar10", help="colour images: a data set's name or an .npz file")
    parser.add_argument("--data-dir", default="data")
    options = parser.parse_args()
    if options.check == "norms":
        norms()
    else:
        fine_tune(options.source, options.data_dir)
