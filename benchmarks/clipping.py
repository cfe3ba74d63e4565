"""Whether the default, cheap l2 clipping keeps the gain of the exact one, which is `strict=True`.

Nothing is tuned here: the question is only whether the two kinds of clipping agree.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipreg import NoisyDataModule
from lipreg.constraints import project_after_step

CONTEXT = 32
METHODS = {"None": None, "Exact clip": True, "Default clip": False}


class CharacterModel(nn.Module):
    def __init__(self, characters: int, width: int) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(characters, width), nn.Embedding(CONTEXT, width)
        block = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.ModuleList([block(), block()])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, characters))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each next character."""
        x, mask = (
            self.characters(text[:, :-1]) + self.positions.weight,
            nn.Transformer.generate_square_subsequent_mask(CONTEXT),
        )
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


def language(strict: bool | None, width: int, steps: int) -> float:
    """Held-out loss on the text of Python's built-in help, with AdamW from 0.03 down a cosine, and a bound of 2."""
    symbols, text = torch.tensor(list("".join(topics.values()).encode())).unique(return_inverse=True)
    rows = text[: len(text) // (CONTEXT + 1) * (CONTEXT + 1)].view(-1, CONTEXT + 1)
    train, held_out = rows[: -len(rows) // 10], rows[-len(rows) // 10 :]
    model = CharacterModel(len(symbols), width)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03, weight_decay=0.1 * (strict is None), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    if strict is not None:
        project_after_step(model, optimizer, 2, 2, layers="blocks.*", method="clip", strict=strict)
    for _ in range(steps):
        optimizer.zero_grad()
        model(train[torch.randint(len(train), (16,))]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return model(held_out).item()


def new_tasks(strict: bool | None, images: Tensor, steps: int) -> float:
    """Training accuracy on the last of 16 sets of random labels: a 100-100 MLP, Adam at 0.003 and a bound of 4."""
    model = nn.Sequential(
        nn.Linear(images.shape[1], 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.003, fused=True)
    if strict is not None:
        project_after_step(model, optimizer, 4, 2, method="clip", strict=strict)
    for labels in torch.randint(10, (16, len(images))):
        for rows in torch.randint(len(images), (steps, 64)):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return 100 * (model(images).argmax(1) == labels).float().mean().item()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clipping", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the rows whose names contain this")
    parser.add_argument("--data", default="mnist", help="a named data set")
    parser.add_argument("--data-dir", default="~/.cache/lipreg")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args(arguments)
    data = NoisyDataModule(options.data, max_train_rows=512, data_dir=options.data_dir)
    data.setup()
    pixels = data.train[:][0].flatten(1)
    pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min())
    tasks: dict[str, Callable[[bool | None], float]] = {
        "Held-out loss, width 64": partial(language, width=64, steps=options.steps),
        "Held-out loss, width 128": partial(language, width=128, steps=options.steps),
        "Accuracy on the 16th task, %": partial(new_tasks, images=pixels, steps=options.steps),
    }
    print(f"Mean (least to most) of {options.seeds} seeds\n\n| Task | {' | '.join(METHODS)} |\n{'|---' * 4}|")
    for name, task in tasks.items():
        if options.only not in name:
            continue
        cells = []
        for strict in METHODS.values():
            values = []
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                values.append(task(strict))
            cells.append(f"{statistics.mean(values):.4g} ({min(values):.4g} to {max(values):.4g})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
