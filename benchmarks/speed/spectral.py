"""Spectral normalization and the l2 projection, against torch's parametrization and deel-torchlip."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.optim import Optimizer

from benchmarks.speed import cases
from benchmarks.speed.cases import Case
from benchmarks.speed.harness import Contenders, Row, Seconds, Target
from lipreg import SpectralNormalization
from lipreg.constraints import normalize_spectrum, project_after_step
from lipreg.models import Classifier

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)
OURS: dict[str, Callable[[nn.Module, Optimizer], object]] = {
    "published": partial(normalize_spectrum, iterations=1, conv="reshape"),
    "default": normalize_spectrum,
    "projection": lambda network, optimizer: project_after_step(network, optimizer, 1, 2, layers=_names(network)),
    "clip": lambda network, optimizer: project_after_step(network, optimizer, 1, 2, method="clip"),
}


def _names(network: nn.Module) -> list[str]:
    return [name for name, module in network.named_modules() if isinstance(module, LAYERS)]


def parametrized(network: nn.Module) -> nn.Module:
    for name in _names(network):
        spectral_norm(network.get_submodule(name))
    return network


def in_torchlip(network: nn.Module) -> nn.Module:
    """The same network in torchlip's layers, at their defaults, which also make each weight orthogonal."""
    from deel import torchlip

    for name in _names(network):
        old = network.get_submodule(name)
        if isinstance(old, nn.Conv2d):
            new = torchlip.SpectralConv2d(old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding)
        else:
            new = torchlip.SpectralLinear(old.in_features, old.out_features)
        network.set_submodule(name, new)
    return network


def plain_loop(case: Case, with_torchlip: bool) -> Contenders:
    def step(network: nn.Module, constrain: Callable[[nn.Module, Optimizer], object] | None = None) -> Callable:
        optimizer = cases.adam(network)
        if constrain:
            constrain(network, optimizer)
        return cases.training_step(case, network, optimizer)

    contenders = {"plain": step(case.network()), "torch": step(parametrized(case.network()))}
    contenders |= {
        name: step(case.network(), how) for name, how in OURS.items() if name != "clip" or case is cases.SMALL_MLP
    }
    return contenders | ({"torchlip": step(in_torchlip(case.network()))} if with_torchlip else {})


def in_trainer(case: Case, steps: int) -> Contenders:
    published = SpectralNormalization(iterations=1, conv="reshape")
    return {
        "plain": cases.fit(case, steps, Classifier(case.network())),
        "torch": cases.fit(case, steps, Classifier(parametrized(case.network()))),
        "published": cases.fit(case, steps, Classifier(case.network()), published),
        "default": cases.fit(case, steps, Classifier(case.network()), SpectralNormalization()),
    }


def added_time(name: str) -> Target:
    def share(seconds: Seconds) -> float:
        return (seconds[name] - seconds["plain"]) / (seconds["torch"] - seconds["plain"])

    return Target(f"{name}: added time / torch's", share, at_most=1 / 3 if name == "published" else 1 / 2)


def over_torchlip(name: str) -> Target:
    return Target(f"{name}: step's speed-up over torchlip", lambda s: s["torchlip"] / s[name], at_least=2)


def rows() -> Iterator[Row]:
    has_torchlip = find_spec("deel") is not None
    for case in [
        cases.SMALL_MLP,
        cases.MLP_2K,
        cases.MLP_4K,
        cases.SHALLOW,
        cases.PLAIN_CNN,
        cases.VGG19,
        *cases.UNTUNED,
    ]:
        with_torchlip = has_torchlip and case in (cases.SMALL_MLP, cases.MLP_2K, cases.PLAIN_CNN)
        targets = [added_time(name) for name in ("published", "default", "projection")]
        if with_torchlip:
            targets += map(over_torchlip, ["default", "projection", *["clip"] * (case is cases.SMALL_MLP)])
        yield Row("l2 constraints, plain loop", case.name, partial(plain_loop, case, with_torchlip), tuple(targets))
    for case, steps in ((cases.SMALL_MLP, 200), (cases.MLP_2K, 30)):
        targets = [added_time("published"), added_time("default")]
        label = f"{case.name}, {steps} steps"
        yield Row("spectral normalization, callback", label, partial(in_trainer, case, steps), tuple(targets))
