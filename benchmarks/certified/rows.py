"""The benchmark's rows. Radii are for pixels from 0 to 1."""

from typing import NamedTuple

from benchmarks.certified.training import Hidden, Setting


class Row(NamedTuple):
    source: str
    radius: float
    target: float  # certified accuracy on the test set
    minutes: float  # of CPU time, for one of lipreg's runs
    hidden: Hidden
    epochs: int
    grid: tuple[Setting, ...]
    batch_size: int = 1024
    bfloat16: bool = False  # autocast in training, which is slow on a CPU without bfloat16 instructions
    torchlip_seeds: int | None = None  # if fewer than lipreg's


def _muon(*settings: tuple[float, float, float]) -> tuple[Setting, ...]:
    """A grid from each setting's rate, radius and temperature."""
    return tuple(Setting("muon", *setting) for setting in settings)


ROWS = {
    "mnist-1min": Row(
        "mnist",
        radius=1.58,
        target=0.628,
        minutes=1,
        hidden=(256,) * 3,
        epochs=8,
        grid=_muon((0.01, 2.2, 0.25), (0.03, 2.2, 0.25), (0.09, 2.2, 0.25)),
    ),
    "mnist-10min": Row(
        "mnist",
        radius=1.58,
        target=0.7,
        minutes=10,
        hidden=(256,) * 5,
        epochs=40,
        grid=_muon((0.02, 2.2, 0.25)),
        bfloat16=True,
    ),
    "fashion-mnist": Row(
        "fashion_mnist",
        radius=0.5,
        target=0.77,
        minutes=10,
        hidden=(256,) * 3,
        epochs=30,
        grid=_muon((0.02, 1.0, 0.15), (0.02, 1.25, 0.2)),
        bfloat16=True,
    ),
    "cifar10": Row(
        "cifar10",
        radius=36 / 255,
        target=0.53,
        minutes=30,
        hidden=((4, 96, 1), (2, 128, 0), (2, 256, 0), 256),
        epochs=15,
        grid=_muon((0.007, 0.42, 0.28), (0.012, 0.42, 0.21)),
        batch_size=256,
        bfloat16=True,
        torchlip_seeds=1,
    ),
}
# How much of the first row's figure the margin loss brings.
ROWS["mnist-cross-entropy"] = ROWS["mnist-1min"]._replace(grid=_muon((0.03, 0, 0.6), (0.03, 0, 1.0), (0.03, 0, 1.6)))
