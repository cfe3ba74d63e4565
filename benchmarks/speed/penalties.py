"""The penalties: the Jacobian in every fourth update, L2 on wide layers, the callback, WGAN-GP and token inputs."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.speed import cases
from benchmarks.speed.cases import Case
from benchmarks.speed.harness import Contenders, Row, adds, faster, multiple
from lipreg import Penalty, functional
from lipreg.models import Classifier

STRENGTH = 1e-4
EVERY = 4


def steps(network: nn.Module, losses: dict[str, Callable[[], Tensor]], count: int = 1) -> Contenders:
    """They share one network, so that none has better luck with memory than another."""
    optimizer = cases.adam(network)

    def run(loss: Callable[[], Tensor]) -> None:
        for _ in range(count):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    return {name: partial(run, loss) for name, loss in losses.items()}


def mixin_steps(case: Case, settings: dict[str, float], count: int) -> Contenders:
    model, (x, y) = Classifier(case.network(), **settings), case.batch()  # type: ignore[arg-type]

    def penalized() -> Tensor:
        logits, penalty = model.penalized_forward(x)
        return F.cross_entropy(logits, y.random_(10)) + penalty

    return steps(model, {"lipreg": penalized, "plain step": lambda: F.cross_entropy(model(x), y.random_(10))}, count)


def callback_fits(case: Case, count: int, name: str, every: int = 1) -> Contenders:
    weight, mixed = {name: STRENGTH}, Classifier(case.network(), jacobian_every_n_steps=every)
    setattr(mixed, f"{name}_weight", STRENGTH)
    callback = Penalty(**weight, jacobian_every_n_steps=every)  # type: ignore[arg-type]
    return {
        "lipreg": cases.fit(case, count, Classifier(case.network()), callback),
        "mixin": cases.fit(case, count, mixed),
        "plain fit": cases.fit(case, count, Classifier(case.network())),
    }


def critic_steps() -> Contenders:
    """A DCGAN critic on 32 real and 32 generated images of 32x32."""
    blocks = [(nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2)) for a, b in ((3, 64), (64, 128), (128, 256))]
    critic = nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(4096, 1))
    real, fake = torch.randn(2, 32, 3, 32, 32)

    def by_hand() -> Tensor:
        points = fake.lerp(real, torch.rand(len(real), 1, 1, 1)).requires_grad_()
        (gradient,) = torch.autograd.grad(critic(points).sum(), points, create_graph=True)
        return (gradient.flatten(1).norm(dim=1) - 1).square().mean()

    return steps(critic, {"lipreg": partial(functional.gradient_penalty, critic, real, fake), "by hand": by_hand})


def token_steps() -> Contenders:
    """Two transformer blocks of width 256 classify 16 texts of 64 tokens."""
    blocks = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(1000, 256), *blocks, nn.Flatten(), nn.Linear(64 * 256, 10))
    tokens, y, body = torch.randint(1000, (16, 64)), torch.randint(10, (16,)), model[1:]

    def loss(logits: Tensor, term: Tensor | float = 0.0) -> Tensor:
        return F.cross_entropy(logits, y.random_(10)) + STRENGTH * term

    def by_hand() -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            logits = body(vectors := model[0](tokens))
        (gradient,) = torch.autograd.grad(logits, vectors, torch.randn_like(logits).sign(), create_graph=True)
        return loss(logits, gradient.square().sum() / len(tokens))

    return steps(
        model,
        {
            "lipreg": lambda: loss(*functional.jacobian_forward(model, tokens)),
            "by hand": by_hand,
            "plain step": lambda: loss(model(tokens)),
        },
    )


def rows() -> Iterator[Row]:
    sparse = {"jacobian_weight": STRENGTH, "jacobian_every_n_steps": EVERY}
    for case in (cases.SMALL_MLP, cases.MLP_2K, cases.SHALLOW, cases.PLAIN_CNN, cases.UNTUNED[0]):
        contenders = partial(mixin_steps, case, sparse, EVERY)
        yield Row("Jacobian in every fourth step", case.name, contenders, (multiple("plain step", 1.35),), rounds=3)
    for case in (cases.MLP_2K, cases.MLP_4K):
        contenders = partial(mixin_steps, case, {"l2_weight": STRENGTH}, 1)
        yield Row("L2 penalty on wide dense layers", case.name, contenders, (adds("plain step", 0.05),), rounds=9)
    for name, case, count, every, target in (
        ("jacobian", cases.SMALL_MLP, 200, EVERY, multiple("plain fit", 1.35)),
        ("jacobian", cases.SHALLOW, 60, EVERY, multiple("plain fit", 1.35)),
        ("l2", cases.MLP_2K, 12, 1, adds("plain fit", 0.05)),
    ):
        label = f"{name}{' in every fourth step' * (every > 1)}, {case.name}, {count} steps"
        yield Row(
            "Penalty callback", label, partial(callback_fits, case, count, name, every), (target, multiple("mixin"))
        )
    yield Row("Gradient penalty", "DCGAN critic", critic_steps, (faster("by hand"),))
    yield Row("Jacobian at the embeddings", "transformer", token_steps, (multiple("plain step"), faster("by hand")))
