"""The guides' conditional GAN and distance-aware classifier, against torch's own method and explicit matrices."""

import copy

import lightning as L
import pytest
import torch
from reference import true_norm
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader
from training import Plain, loader, trainer

from lipreg import LipschitzProjection, SpectralNormalization
from lipreg.functional import gradient_penalty

LABELS = torch.arange(8) % 3
REAL, NOISE = torch.randn(2, 8, 1, 4, 4, generator=torch.Generator().manual_seed(0))


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.score, self.classes = nn.Conv2d(1, 2, 3, 2, 1), nn.Linear(8, 1), nn.Embedding(3, 8)

    def forward(self, images, labels):
        features = self.convolution(images).tanh().flatten(1)
        return self.score(features)[:, 0] + (self.classes(labels) * features).sum(1)


def penalty_by_hand(critic, real, fake, args):
    points = fake.detach().lerp(real, torch.rand(len(real), 1, 1, 1)).requires_grad_()
    (gradient,) = torch.autograd.grad(critic(points, *args).sum(), points, create_graph=True)
    return (gradient.flatten(1).norm(dim=1) - 1).square().mean()


class GAN(L.LightningModule):
    def __init__(self, penalty):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic, self.penalty = nn.ConvTranspose2d(1, 1, 3, padding=1), Critic(), penalty
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.05) for part in (self.critic, self.generator)]

    def training_step(self, batch, batch_idx):
        torch.manual_seed(batch_idx)
        critic_optimizer, generator_optimizer = self.optimizers()
        fake = self.generator(NOISE)
        loss = self.critic(fake.detach(), LABELS).mean() - self.critic(REAL, LABELS).mean()
        self.update(
            critic_optimizer, loss + (self.penalty(self.critic, REAL, fake, args=(LABELS,)) if self.penalty else 0)
        )
        self.update(generator_optimizer, -self.critic(fake, LABELS).mean())

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


def fitted(gan, *callbacks):
    trainer(*callbacks, max_epochs=1).fit(gan, DataLoader(range(6)))
    return gan


@pytest.mark.parametrize("penalties", [(None, None), (gradient_penalty, penalty_by_hand)], ids=["plain", "penalized"])
def test_a_conditional_gan_trains_as_under_torchs_spectral_norm(penalties):
    gan, reference = map(GAN, penalties)
    for layer in reference.critic.children():
        spectral_norm(layer, n_power_iterations=30)
    fitted(gan, SpectralNormalization(layers=["critic.*", "critic.classes"], conv="reshape", iterations=8))
    fitted(reference)
    for name in ("generator", "critic.convolution", "critic.score", "critic.classes"):
        ours, theirs = (each.get_submodule(name).weight for each in (gan, reference))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("penalty", [None, gradient_penalty])
def test_a_conditional_critics_true_norms_are_one(penalty):
    critic = fitted(GAN(penalty), SpectralNormalization(layers=["critic.*", "critic.classes"])).critic
    norms = [true_norm(critic.convolution, 2, (1, 4, 4)), true_norm(critic.score, 2, (8,))]
    assert [*norms, torch.linalg.matrix_norm(critic.classes.weight, 2).item()] == pytest.approx([1, 1, 1], rel=0.01)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 1, 3, padding=1)
        )

    def forward(self, x):
        return x + self.branch(x)


@pytest.mark.parametrize(
    "arguments", [{"bound": 0.512, "network": "*.branch"}, {"bound": {"Conv2d": 0.8, "BatchNorm2d": 0.8}}], ids=str
)
def test_a_distance_aware_classifier_neither_collapses_nor_stretches(arguments):
    module = Plain(nn.Sequential(Block(), Block(), nn.Flatten(), nn.Linear(36, 3)))
    trainer(LipschitzProjection(p=2, **arguments)).fit(module, loader())
    for block in copy.deepcopy(module.net[:2]).eval():
        norms = [true_norm(block.branch[index], 2, (channels, 6, 6)) for index, channels in [(0, 1), (1, 3), (3, 3)]]
        assert 0.79 < max(norms) < 0.808
        for x in torch.randn(4, 1, 1, 6, 6):
            singular_values = torch.linalg.svdvals(torch.func.jacrev(block)(x).view(36, 36))
            assert 1 - 0.53 < singular_values.min() <= singular_values.max() < 1 + 0.53
