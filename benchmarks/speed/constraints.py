"""What the constraints add to training. Every step from the first is counted, and settling has rows of its own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from benchmarks.speed import cases
from benchmarks.speed.cases import Case
from benchmarks.speed.harness import Contenders, Row, Seconds, Target, multiple
from lipreg import LipschitzProjection, SpectralNormalization
from lipreg.constraints import Constraint

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)
WEIGHTS = ["Linear", "Conv*"]
METHODS: dict[str, Callable[[Case], Any]] = {
    "clip": lambda case: LipschitzProjection(2, 2, method="clip"),
    "spectral": lambda case: SpectralNormalization(),
    "l2": lambda case: LipschitzProjection(2, 2, layers=WEIGHTS[: 1 + case.convolutional]),
    "l1": lambda case: LipschitzProjection(8, 1),
    "l-inf": lambda case: LipschitzProjection(8, "inf"),
    "l-inf clip": lambda case: LipschitzProjection(8, "inf", method="clip"),
    "strict": lambda case: LipschitzProjection(1, 2, strict=True),
    "strict clip": lambda case: LipschitzProjection(1, 2, method="clip", strict=True),
    "orthogonal": lambda case: LipschitzProjection(1, 2, method="orthogonal"),
    "network": lambda case: LipschitzProjection(8, 2, network=True),
    "embeddings and gains too": lambda case: LipschitzProjection(
        1.1, 2, layers=["*", "Embedding", "LayerNorm"], relative=True
    ),
    "relative spectral": lambda case: SpectralNormalization(relative=True),
    "LoRA": lambda case: LipschitzProjection(1.1, 2, relative=True),
}


def parametrized(network: nn.Module) -> nn.Module:
    for module in list(network.modules()):
        if isinstance(module, LAYERS):
            spectral_norm(module)
    return network


def constrained(case: Case, method: str) -> tuple[Callable[[], None], Constraint]:
    """A training step under the constraint, and its handle."""
    optimizer = case.optimizer(network := case.network())
    handle = Constraint(network, METHODS[method](case).settings).attach([optimizer], case.batch()[0][:2])
    return cases.training_step(case, network, optimizer), handle


def plain_loop(case: Case, *methods: str) -> Contenders:
    def free(network: nn.Module) -> Callable[[], None]:
        return cases.training_step(case, network, case.optimizer(network))

    contenders = {"plain": free(case.network())} | {
        each: constrained(case, each)[0] for each in methods if each != "torch"
    }
    return contenders | ({"torch": free(parametrized(case.network()))} if "torch" in methods else {})


def in_trainer(case: Case, steps: int, *methods: str) -> Contenders:
    def fit(method: str) -> None:
        network = parametrized(case.network()) if method == "torch" else case.network()
        callbacks = [METHODS[method](case)] if method in METHODS else []
        cases.fit(case, steps, cases.Module(network, case.batch()[0][:2]), *callbacks)()

    return {method: partial(fit, method) for method in ("plain", *methods)}


def settling(case: Case, method: str) -> Contenders:
    step, handle = constrained(case, method)
    for _ in range(8):
        step()

    def settle() -> None:
        with handle.settled():  # undone each time, so that there is always something to settle
            pass

    return {"step": step, "lipreg": settle}


def added(name: str, at_most: float | None = None) -> Target:
    return Target(f"{name}: added", lambda s: s[name] / s["plain"] - 1, at_most=at_most, format="{:.1%}")


def against_torch(name: str, at_most: float) -> Target:
    def share(seconds: Seconds) -> float:
        return (seconds[name] - seconds["plain"]) / (seconds["torch"] - seconds["plain"])

    return Target(f"{name}: added time / torch's", share, at_most=at_most)


def _rows(
    work: str, case: Case, targets: dict[str, Target], steps: int, fit_steps: int = 0, torch: bool = False
) -> Iterator[Row]:
    methods, figures = [*targets, *["torch"] * torch], tuple(targets.values())
    if steps:
        yield Row(
            work, f"{case.name}, loop, {steps:,} steps", partial(plain_loop, case, *methods), figures, steps, False
        )
    if fit_steps:
        label = f"{case.name}, fit of {fit_steps:,} steps"
        yield Row(work, label, partial(in_trainer, case, fit_steps, *methods), figures, 2, False)


def rows() -> Iterator[Row]:
    for case, limit, steps, fit_steps in (
        (cases.TRANSFORMER_256, 0.1, 200, 100),
        (cases.TRANSFORMER_768, 0.1, 64, 0),
        (cases.MLP_1K, 0.75, 500, 300),
        (cases.MLP_2K, 0.75, 200, 0),
        (cases.MLP_4K, 0.75, 64, 0),
    ):
        yield from _rows("l2 clip", case, {"clip": added("clip", limit)}, steps, fit_steps)
    for case, limit, steps, fit_steps in (
        (cases.SMALL_MLP, 1, 1000, 1000),
        (cases.SHALLOW, 1, 1000, 0),
        (cases.MLP_2K, 0.5, 100, 0),
        (cases.PLAIN_CNN, 0.5, 100, 0),
        (cases.RESNET, 0.5, 64, 0),
    ):
        targets = {name: against_torch(name, limit) for name in ("spectral", "l2")}
        yield from _rows("Spectral normalization and l2 projection", case, targets, steps, fit_steps, torch=True)
    for case, steps, fit_steps in (
        (cases.SMALL_MLP, 0, 1000),
        (cases.SHALLOW, 0, 1000),
        (cases.MLP_1K, 0, 1000),
        (cases.TRANSFORMER_256, 40, 0),
        (cases.RESNET, 40, 0),
        (cases.MOBILENET, 40, 0),
    ):
        targets = {name: added(name, 0.03 if case.convolutional else 0.05) for name in ("l1", "l-inf")}
        yield from _rows("l1 and l-infinity projection", case, targets, steps, fit_steps)
    for case, methods, steps in (
        (cases.SMALL_MLP, ("strict", "strict clip", "orthogonal", "network"), 300),
        (cases.MLP_1K, ("strict", "orthogonal"), 20),
        (cases.TRANSFORMER_256, ("embeddings and gains too", "relative spectral"), 40),
        (cases.GPT2_LORA, ("LoRA",), 40),
    ):
        yield from _rows("Other constraints", case, {name: added(name) for name in methods}, steps)
    for case, method in ((cases.SMALL_MLP, "spectral"), (cases.MLP_2K, "clip"), (cases.RESNET, "spectral")):
        yield Row("Settling", f"{case.name}, {method}", partial(settling, case, method), (multiple("step"),), 3, False)
