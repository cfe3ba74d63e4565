"""The Jacobian, L2, DARC1 and LCNN penalties."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.speed import cases
from benchmarks.speed.cases import Case
from benchmarks.speed.harness import Contenders, Row, adds, faster, multiple
from lipreg import functional
from lipreg.models import Classifier

STRENGTH = 1e-4

Forward = Callable[[nn.Module, Tensor], tuple[Tensor, Tensor]]

CHEAP: dict[str, Callable[[nn.Module, Tensor], Tensor]] = {
    "L2": lambda network, logits: functional.l2_penalty(network),
    "DARC1": lambda network, logits: functional.darc1_penalty(logits),
    "LCNN": lambda network, logits: functional.lcnn_penalty(logits),
}


def by_autograd(network: nn.Module, x: Tensor, exact: bool) -> tuple[Tensor, Tensor]:
    """The Jacobian penalty in straightforward PyTorch: one random direction, or a loop over the classes."""
    logits = network(x := x.detach().requires_grad_())
    signs = torch.empty_like(logits).random_(2) * 2 - 1
    directions = [signs * one_hot for one_hot in torch.eye(logits.shape[1])] if exact else [signs]
    gradients = [torch.autograd.grad(logits, x, direction, create_graph=True)[0] for direction in directions]
    return logits, torch.stack([gradient.square().sum() for gradient in gradients]).sum() / len(x)


def steps(case: Case, forwards: dict[str, Forward]) -> Contenders:
    """They share one network, so that none has better luck with memory than another."""
    network, (x, y) = case.network(), case.batch()
    optimizer = cases.adam(network)

    def step(forward: Forward) -> None:
        optimizer.zero_grad()
        logits, penalty = forward(network, x)
        (F.cross_entropy(logits, y.random_(10)) + STRENGTH * penalty).backward()
        optimizer.step()

    plain = cases.training_step(case, network, optimizer)
    return {name: partial(step, forward) for name, forward in forwards.items()} | {"plain step": plain}


def cheap_forward(name: str, network: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    logits = network(x)
    return logits, CHEAP[name](network, logits)


def fits(case: Case, count: int, name: str) -> Contenders:
    penalized = Classifier(case.network())
    setattr(penalized, f"{name.lower()}_weight", STRENGTH)
    return {
        "lipreg": cases.fit(case, count, penalized),
        "plain fit": cases.fit(case, count, Classifier(case.network())),
    }


def rows() -> Iterator[Row]:
    small = [cases.SMALL_MLP, cases.MLP_2K, cases.SHALLOW, cases.PLAIN_CNN]
    every = [*small, cases.VGG19, cases.WRN, *cases.UNTUNED]
    for case in every:
        forwards: dict[str, Forward] = {
            "lipreg": functional.jacobian_forward,
            "plain autograd": partial(by_autograd, exact=False),
        }
        targets = [multiple("plain step", 2), faster("plain autograd")]
        if case in small:  # on the others it takes tens of seconds and many GiB
            forwards["exact loop"] = partial(by_autograd, exact=True)
            targets.append(faster("exact loop", 5))
        yield Row("Jacobian penalty, function", case.name, partial(steps, case, forwards), tuple(targets), rounds=3)
    for name in CHEAP:
        for case in every:
            contenders = partial(steps, case, {"lipreg": partial(cheap_forward, name)})
            yield Row(f"{name} penalty, function", case.name, contenders, (adds("plain step", 0.03),))
    for name in ("Jacobian", *CHEAP):
        target = multiple("plain fit", 2) if name == "Jacobian" else adds("plain fit", 0.03)
        for case, count in ((cases.SMALL_MLP, 200), (cases.MLP_2K, 20), (cases.SHALLOW, 100), (cases.UNTUNED[0], 3)):
            yield Row(
                f"{name} penalty, mixin", f"{case.name}, {count} steps", partial(fits, case, count, name), (target,)
            )
