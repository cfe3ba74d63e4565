"""Whether a network can still learn after many tasks.

A 100-100 MLP learns 16 sets of random labels for the same 512 images, one set after another. The score is its
accuracy on the labels that it has just been trained on, since there is nothing to generalize to.
"""

from functools import partial
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.gains.search import Search, Setting
from lipreg import NoisyDataModule
from lipreg.constraints import project_after_step

TASKS, IMAGES, BATCH_SIZE, STEPS = 16, 512, 64, 500
RATES = 0.001, 0.003


def images(source: str, data_dir: str) -> Tensor:
    """Rows of pixels from 0 to 1."""
    data = NoisyDataModule(source, max_train_rows=IMAGES, data_dir=data_dir).variant(noise=0.0, seed=0)
    pixels = data.train[:][0].flatten(1)
    return (pixels - pixels.min()) / (pixels.max() - pixels.min())


def train(
    method: str,
    lr: float,
    decay: float = 0.0,
    pull: float = 0.0,
    bound: float | None = None,
    *,
    x: Tensor,
    steps: int = STEPS,
    strict: bool = False,
) -> dict[str, float]:
    """``pull`` is the weight of half the squared distance from the starting weights."""
    model = nn.Sequential(nn.Linear(x.shape[1], 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay, fused=True)
    starts = {parameter: parameter.detach().clone() for parameter in model.parameters() if pull}
    if bound:
        project_after_step(model, optimizer, bound, 2, method="clip", strict=strict)
    accuracies = {}
    for task, labels in enumerate(torch.randint(10, (TASKS, len(x))), 1):
        for rows in torch.randint(len(x), (steps, BATCH_SIZE)):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), labels[rows]).backward()
            for parameter, start in starts.items():
                assert parameter.grad is not None
                parameter.grad.add_(parameter.detach() - start, alpha=pull)
            optimizer.step()
        accuracies[f"task_{task}"] = (model(x).argmax(1) == labels).double().mean().item()
    return accuracies


def search(x: Tensor, steps: int = STEPS) -> Search:
    def grid(name: str, *values: float) -> list[Setting]:
        return [{"lr": lr, name: value} for lr, value in product(RATES, values)]

    grids: dict[str, list[Setting]] = {
        "Adam": [{"lr": lr} for lr in (1e-4, 2e-4, 3e-4, 5e-4, 1e-3, 2e-3, 3e-3, 1e-2)],
        "Weight decay": grid("decay", 0.1, 0.3, 1, 3),
        "Penalty towards the start": grid("pull", 3e-4, 1e-3, 3e-3, 1e-2),
        "Clipping": grid("bound", 2, 4, 6, 8),
    }
    return Search(partial(train, x=x, steps=steps), grids, f"task_{TASKS}")
