"""The models that are timed, and their plain training step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from lipreg import models

WORDS = 1_000


def adam(network: nn.Module) -> Optimizer:
    """The fastest Adam that torch has, which makes the plain step as hard to keep up with as it can be."""
    return torch.optim.Adam(network.parameters(), 1e-3, fused=True)


@dataclass(frozen=True)
class Case:
    """A model at its paper's batch size."""

    name: str
    build: Callable[[tuple[int, ...], int], nn.Module]
    input_shape: tuple[int, ...]
    batch_size: int
    convolutional: bool = True
    words: int = 0  # if not 0, the input is tokens
    optimizer: Callable[[nn.Module], Optimizer] = adam

    def network(self) -> nn.Module:
        """The plain module, with the same weights each time."""
        torch.manual_seed(0)
        model = self.build(self.input_shape, 10)
        return getattr(model, "network", model)

    def batch(self) -> tuple[Tensor, Tensor]:
        """Random inputs, with labels that can be learned from them."""
        shape = (self.batch_size, *self.input_shape)
        x = torch.randint(self.words, shape) if self.words else torch.randn(shape)
        return x, x[:, 0] % 10 if self.words else x.flatten(1)[:, :10].argmax(1)


class Transformer(nn.Module):
    """Two pre-norm blocks that classify a text."""

    def __init__(self, shape: tuple[int, ...], classes: int, width: int = 256) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, width), nn.Embedding(shape[0], width)
        block = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.blocks, self.head = nn.Sequential(block(), block(), nn.LayerNorm(width)), nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.words(tokens) + self.positions.weight)[:, 0])


class AdaptedGPT2(nn.Module):
    """Two blocks of width 256, with LoRA of rank 8 on attention."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2Config, GPT2Model

        super().__init__()
        body: Any = GPT2Model(GPT2Config(vocab_size=WORDS, n_embd=256, n_layer=2, n_head=4))
        self.body, self.classes = get_peft_model(body, LoraConfig(r=8, fan_in_fan_out=True)), classes

    def forward(self, tokens: Tensor) -> Tensor:
        return self.body(tokens).last_hidden_state[:, -1, : self.classes]


class Module(L.LightningModule):
    """The least that a user writes around a network."""

    def __init__(self, network: nn.Module, example: Tensor) -> None:
        super().__init__()
        self.network, self.example_input_array = network, example

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> Optimizer:
        return adam(self)


def _mlp(name: str, inputs: int, width: int) -> Case:
    return Case(name, lambda shape, classes: models.MLP(shape, classes, (width, width)), (inputs,), 100, False)


def _torchvision(name: str, architecture: str) -> Case:
    def build(shape: tuple[int, ...], classes: int) -> nn.Module:
        import torchvision

        return torchvision.models.get_model(architecture, num_classes=classes)

    return Case(name, build, (3, 64, 64), 32)


SMALL_MLP = _mlp("small MLP", 64, 256)
MLP_1K = _mlp("1K MLP", 784, 1024)
MLP_2K = _mlp("2K MLP", 784, 2048)
MLP_4K = _mlp("4K MLP", 784, 4096)
SHALLOW = Case("ShallowConvNet", models.ShallowConvNet, (54,), 128)
PLAIN_CNN = Case("PlainCNN", models.PlainCNN, (3, 32, 32), 100)
RESNET = _torchvision("ResNet-18", "resnet18")
MOBILENET = _torchvision("MobileNetV2", "mobilenet_v2")
UNTUNED = [RESNET, MOBILENET]
TRANSFORMER_256 = Case("transformer of width 256", Transformer, (64,), 16, False, WORDS)
TRANSFORMER_768 = Case("transformer of width 768", partial(Transformer, width=768), (64,), 16, False, WORDS)
GPT2_LORA = Case("GPT-2 of width 256 with LoRA", AdaptedGPT2, (64,), 16, False, WORDS)


def training_step(case: Case, network: nn.Module, optimizer: Optimizer) -> Callable[[], None]:
    """One step on the next batch."""
    batches = _batches(case)

    def step() -> None:
        x, y = next(batches)
        optimizer.zero_grad()
        F.cross_entropy(network(x), y).backward()
        optimizer.step()

    return step


def fit(case: Case, steps: int, model: L.LightningModule, *callbacks: L.Callback) -> Callable[[], None]:
    """One whole ``Trainer.fit``, set-up included."""
    batches = list(islice(_batches(case), steps))

    def run() -> None:
        trainer = L.Trainer(
            accelerator=torch.get_default_device().type,
            devices=1,
            max_epochs=1,
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))  # type: ignore[arg-type]

    return run


def _batches(case: Case) -> Iterator[tuple[Tensor, Tensor]]:
    """The same for every contender. Each round through the inputs has a new fifth of random labels, so that the
    gradients do not dwindle into slow denormal numbers."""
    torch.manual_seed(0)
    inputs = [case.batch() for _ in range(32)]
    return cycle([(x, y.where(torch.rand(len(y)) > 0.2, torch.randint_like(y, 10))) for x, y in inputs * 32])
