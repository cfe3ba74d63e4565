import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lipreg.functional import gradient_penalty


class Critic(nn.Module):
    """Conditional, with a score for each patch."""

    def __init__(self, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(2, 3, 2), middle or nn.Identity(), nn.Tanh(), nn.Conv2d(3, 1, 2))
        self.classes = nn.Embedding(3, 1)
        self.double()

    def forward(self, x, labels):
        return self.body(x) * self.classes(labels)[..., None, None]


def batches(samples=5):
    return *torch.randn(2, samples, 2, 4, 4, dtype=torch.float64), torch.randint(3, (samples,))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@settings(max_examples=20)
@given(samples=st.integers(1, 4), target=st.floats(0, 2), one_sided=st.booleans(), seed=st.integers(0, 99))
def test_value_and_gradient_equal_a_loop_over_samples(samples, target, one_sided, seed):
    critic, (real, fake, labels) = Critic(), batches(samples)
    value = gradient_penalty(
        critic, real, fake, args=(labels,), target=target, one_sided=one_sided, generator=seeded(seed)
    )
    expected = 0
    for share, a, b, label in zip(
        torch.rand(samples, generator=seeded(seed)).double(), real, fake, labels, strict=True
    ):
        x = (share * a + (1 - share) * b).requires_grad_()
        norm = torch.autograd.grad(critic(x[None], label[None]).sum(), x, create_graph=True)[0].norm()
        expected += (norm - target) ** 2 * (norm > target or not one_sided) / samples
    results = [
        (v, torch.autograd.grad(v, list(critic.parameters()), materialize_grads=True)) for v in (value, expected)
    ]
    torch.testing.assert_close(*results)


def test_no_gradient_reaches_the_generator():
    real, fake, labels = batches()
    gradient_penalty(Critic(), real.requires_grad_(), fake.requires_grad_(), args=(labels,)).backward()
    assert real.grad is fake.grad is None


def test_train_mode_batch_norm_does_not_cancel():
    critic, x = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1)), torch.randn(512, 1)
    slope = critic[1].weight.item() / x.std().item()
    assert gradient_penalty(critic, x, x, target=0).item() == pytest.approx(slope**2, rel=0.03)


def test_a_flat_critic_has_finite_gradients():
    critic = nn.Linear(3, 1)
    nn.init.zeros_(critic.weight)
    value = gradient_penalty(critic, *torch.randn(2, 4, 3))
    value.backward()
    assert value == 1
    assert critic.weight.grad.isfinite().all()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
def test_a_critic_with_attention_in_other_modes(mode):
    critic = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), nn.Flatten(), nn.Linear(12, 1))
    real, fake = torch.randn(2, 8, 3, 4).bfloat16()
    expected = gradient_penalty(critic, real.float(), fake.float(), generator=seeded())
    expected.backward()
    with mode():
        value = gradient_penalty(critic, real.float(), fake, generator=seeded())
    assert value.item() == pytest.approx(expected.item(), rel=0.05)


def test_bad_arguments_are_named():
    x = torch.ones(4, 3)
    with pytest.raises(ValueError, match=r"one shape, got \(4, 3\) and \(1, 3\)"):
        gradient_penalty(nn.Linear(3, 1), x, x[:1])
    with pytest.raises(TypeError, match="int64 have no Jacobian"):
        gradient_penalty(nn.Linear(3, 1), x.long(), x)
    with pytest.raises(ValueError, match="must score each of 4 samples"):
        gradient_penalty(torch.mean, x, x)
    with pytest.raises(ValueError, match="target must be"):
        gradient_penalty(nn.Linear(3, 1), x, x, target=-1)
