"""A small transformer's held-out loss against the learning rate.

It learns to predict the next character of Python's built-in help. Every method has a warm-up, a cosine schedule and
clipped gradients, which are the usual ways to survive a high rate.
"""

import math
from contextlib import nullcontext
from functools import cache, partial
from itertools import product
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.gains.search import Search
from lipreg.constraints import project_after_step
from lipreg.models.optimizers import build_optimizer

CONTEXT, BATCH_SIZE, STEPS = 32, 16, 500
RATES = 0.001, 0.003, 0.01, 0.02, 0.03, 0.1, 0.3
DECAYS, BOUNDS = (0.03, 0.1, 0.3, 1), (1, 2, 3, 5)


class CharacterModel(nn.Module):
    def __init__(self, characters: int, width: int) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(characters, width), nn.Embedding(CONTEXT, width)
        block = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.ModuleList([block(), block()])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, characters))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each next character."""
        x = self.characters(text[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


@cache
def text() -> tuple[int, Tensor, Tensor, Tensor]:
    """The number of different characters, and rows of them for training, validation and test."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # the topics repeat one another
    symbols, codes = torch.tensor(list("\n\n".join(paragraphs).encode())).unique(return_inverse=True)
    rows = codes.unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    test, val, train = rows.tensor_split([len(rows) // 10, len(rows) // 5])
    return len(symbols), train, val, test


def train(
    method: str,
    lr: float,
    decay: float = 0.0,
    bound: float | None = None,
    *,
    width: int = 64,
    steps: int = STEPS,
    strict: bool = False,
) -> dict[str, float]:
    characters, rows, val, test = text()
    model, warm_up = CharacterModel(characters, width), math.ceil(steps / 10)
    optimizer = build_optimizer("muon" if method == "Muon" else "adamw", model, lr, decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / warm_up) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    clip = partial(project_after_step, model, optimizer, p=2, layers="blocks.*", method="clip", strict=strict)
    with clip(bound) if bound else nullcontext():
        for batch in torch.randint(len(rows), (steps, BATCH_SIZE)):
            optimizer.zero_grad()
            model(rows[batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        return {"val_loss": model(val).item(), "test_loss": model(test).item()}


def search(steps: int = STEPS) -> Search:
    decayed = [{"lr": lr, "decay": decay} for lr, decay in product(RATES, DECAYS)]
    clipped = [{"lr": lr, "bound": bound} for lr, bound in product(RATES, BOUNDS)]
    grids = {"AdamW": decayed, "Adam, clipped": clipped, "Muon": decayed}
    return Search(partial(train, steps=steps), grids, "val_loss", apart="lr")
