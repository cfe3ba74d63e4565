"""The models that are timed, and their plain training step."""

from collections.abc import Callable
from dataclasses import dataclass

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from lipreg import models


@dataclass(frozen=True)
class Case:
    """A model at its paper's batch size."""

    name: str
    build: Callable[[tuple[int, ...], int], nn.Module]
    input_shape: tuple[int, ...]
    batch_size: int
    convolutional: bool = True

    def network(self) -> nn.Module:
        """The plain module, with the same weights each time."""
        torch.manual_seed(0)
        model = self.build(self.input_shape, 10)
        return getattr(model, "network", model)

    def batch(self) -> tuple[Tensor, Tensor]:
        return torch.randn(self.batch_size, *self.input_shape), torch.randint(10, (self.batch_size,))


def _mlp(name: str, inputs: int, width: int) -> Case:
    return Case(name, lambda shape, classes: models.MLP(shape, classes, (width, width)), (inputs,), 100, False)


def _torchvision(name: str, architecture: str) -> Case:
    def build(shape: tuple[int, ...], classes: int) -> nn.Module:
        import torchvision

        return torchvision.models.get_model(architecture, num_classes=classes)

    return Case(name, build, (3, 64, 64), 32)


SMALL_MLP = _mlp("small MLP", 64, 256)
MLP_2K = _mlp("2K MLP", 784, 2048)
MLP_4K = _mlp("4K MLP", 784, 4096)
MLP_8K = _mlp("8K MLP", 784, 8192)
SHALLOW = Case("ShallowConvNet", models.ShallowConvNet, (54,), 128)
PLAIN_CNN = Case("PlainCNN", models.PlainCNN, (3, 32, 32), 100)
VGG19 = Case("VGG19", models.VGG19, (3, 32, 32), 100)
WRN = Case("WRN-16-4", models.WideResNet, (3, 32, 32), 50)
UNTUNED = [_torchvision("ResNet-18", "resnet18"), _torchvision("MobileNetV2", "mobilenet_v2")]


def adam(network: nn.Module) -> Optimizer:
    """The fastest Adam that torch has, which makes the plain step as hard to keep up with as it can be."""
    return torch.optim.Adam(network.parameters(), 1e-4, fused=True)


def training_step(case: Case, network: nn.Module, optimizer: Optimizer) -> Callable[[], None]:
    """One step on new random labels, so that the gradients do not dwindle into slow denormal numbers."""
    x, y = case.batch()

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(network(x), y.random_(10)).backward()
        optimizer.step()

    return step


def fit(case: Case, steps: int, model: L.LightningModule, *callbacks: L.Callback) -> Callable[[], None]:
    """One whole ``Trainer.fit``, set-up included."""
    batches = [case.batch() for _ in range(steps)]

    def run() -> None:
        trainer = L.Trainer(
            accelerator="cpu",
            max_epochs=1,
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))  # type: ignore[arg-type]

    return run
