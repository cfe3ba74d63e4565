"""How close the true l2 norms stay after each step: by default, with `strict`, and with `method="orthogonal"`."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import convolutions, explicit_matrix, true_norm
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import lag
from lipreg.constraints import project_after_step

pytestmark = pytest.mark.filterwarnings("ignore:The first projection")


@pytest.mark.parametrize("method", lag.METHODS)
@pytest.mark.parametrize("rate", ["0.001", "0.02"])
@pytest.mark.parametrize(("model", "width"), [(lag.mlp, 96), (lag.cnn, 4)])
def test_the_default_is_within_five_percent_on_99_of_100_steps(model, width, method, rate):
    errors = lag.errors(model(width), method, lag.RATES[rate], 100)
    assert (errors[:-1] > 0.05).sum() <= 1
    assert errors[-1] <= 0.01


def pushed(layer, optimizer, shape, steps):
    """Yield after each step of a training that wants every singular value larger."""
    for _ in range(steps):
        optimizer.zero_grad()
        (-layer(torch.randn(8, *shape).to(layer.weight)).abs().mean()).backward()
        optimizer.step()
        yield


@settings(max_examples=25)
@given(convolutions(), st.sampled_from(["rescale", "clip"]))
def test_strict_holds_for_any_convolution_after_every_step(case, method):
    layer, shape = case
    project_after_step(
        layer, optimizer := torch.optim.Adam(layer.parameters(), 0.3), 0.5, 2, method=method, strict=True
    )
    for _ in pushed(layer, optimizer, shape, 3):
        assert true_norm(layer, 2, shape) <= 0.5 * 1.001


@pytest.mark.parametrize("method", ["rescale", "clip", "orthogonal"])
@pytest.mark.parametrize("rate", [1e-3, 1.0])
@pytest.mark.parametrize("shape", [(5, 9), (150, 120)])
def test_strict_holds_for_dense_layers_after_every_step(shape, rate, method):
    layer = nn.Linear(*shape)
    project_after_step(
        layer, optimizer := torch.optim.Adam(layer.parameters(), rate), 0.5, 2, method=method, strict=True
    )
    for _ in pushed(layer, optimizer, shape[:1], 12):
        assert torch.linalg.matrix_norm(layer.weight.double(), 2).item() == pytest.approx(0.5, rel=1e-3)


def test_strict_holds_for_a_convolution_too_large_for_its_matrix():
    layer = nn.Conv1d(2, 2, 3, padding=1)
    project_after_step(layer, optimizer := torch.optim.Adam(layer.parameters(), 0.1), 0.5, 2, strict=True)
    for _ in pushed(layer, optimizer, (2, 520), 2):
        assert 0.495 <= true_norm(layer, 2, (2, 520)) <= 0.5 * 1.001


@settings(max_examples=40)
@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([nn.init.zeros_, nn.init.ones_, nn.init.normal_]),
    st.sampled_from([torch.optim.SGD, torch.optim.Adam]),
    st.sampled_from([1e-3, 0.1, 100]),
)
def test_orthogonal_from_any_start_at_any_rate(inputs, outputs, start, kind, rate):
    layer = nn.Linear(inputs, outputs)
    start(layer.weight)
    with project_after_step(layer, optimizer := kind(layer.parameters(), rate), 2, 2, method="orthogonal"):
        for _ in pushed(layer, optimizer, (inputs,), 4):
            assert (torch.linalg.svdvals(layer.weight) - 2).abs().max() < 0.03
    assert (torch.linalg.svdvals(layer.weight) - 2).abs().max() < 1e-4


def test_orthogonal_starts_from_the_polar_factor_and_turns_only():
    layer = nn.Linear(7, 4).double()
    left, _, right = torch.linalg.svd(layer.weight.detach(), full_matrices=False)
    project_after_step(layer, torch.optim.SGD(layer.parameters()), 1, 2, method="orthogonal")
    torch.testing.assert_close(weight := layer.weight.detach(), left @ right)
    (layer.weight * (gradient := torch.randn_like(weight))).sum().backward()
    torch.testing.assert_close(layer.weight.grad, gradient - (gradient @ weight.T + weight @ gradient.T) / 2 @ weight)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_orthogonal_convolutions_and_the_others(kind):
    model = nn.Sequential(kind(2, 3, 2, stride=2), nn.Conv2d(3, 3, 3, padding=1)).to(memory_format=torch.channels_last)
    with project_after_step(
        model, optimizer := torch.optim.Adam(model.parameters(), 0.1), 1, 2, method="orthogonal"
    ) as handle:
        (-model(torch.randn(4, 2, 4, 4)).abs().sum()).backward()
        optimizer.step()
    values = torch.linalg.svdvals(explicit_matrix(model[0], (2, 4, 4)))
    torch.testing.assert_close(values, torch.ones_like(values), rtol=0, atol=1e-4)
    assert "Clipped, as they cannot be orthogonal: 1." in handle.summary()


def test_clipping_a_wide_layer_trains_like_the_exact_clip_and_seldom_waits_for_the_host():
    class Waits(TorchDispatchMode):
        steps = set()  # noqa: RUF012

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket.__name__ in ("_local_scalar_dense", "_linalg_eigh", "_linalg_svd", "nonzero"):
                self.steps.add(step)
            return function(*args, **kwargs or {})

    target, inputs = torch.randn(200, 3) @ torch.randn(3, 160) / 20, torch.randn(60, 64, 200)
    ours, exact = nn.Linear(200, 160, bias=False), nn.Linear(200, 160, bias=False)
    optimizers = [torch.optim.SGD(layer.parameters(), 1.0) for layer in (ours, exact)]
    project_after_step(ours, optimizers[0], 1, 2, method="clip")
    exact.load_state_dict(ours.state_dict())
    for step, x in enumerate(inputs):  # noqa: B007
        for layer, optimizer in zip((ours, exact), optimizers, strict=True):
            optimizer.zero_grad()
            (layer(x) - x @ target).square().mean().backward()
            with Waits():
                optimizer.step()
        left, values, right = torch.linalg.svd(exact.weight.detach(), full_matrices=False)
        exact.weight.data = left * values.clamp(max=1) @ right
    assert values[2] > 1
    assert (ours.weight - exact.weight).norm() < 0.02 * exact.weight.norm()
    assert len(Waits.steps) <= len(inputs) / 8


@pytest.mark.parametrize("method", ["clip", "spectral"])
def test_a_jump_of_the_learning_rate_is_met_at_once(method):
    errors = lag.errors(lag.mlp(72), method, lambda step: 1e-6 if step < 130 else 0.01, 150)
    assert errors.max() <= 0.05


def test_under_tf32_clipping_leaves_a_feasible_weight_as_it_is():
    class Rounding(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            rounds = function.overloadpacket.__name__ in ("mm", "bmm")
            return function(*(each.half().float() if rounds else each for each in args), **kwargs or {})

    layer = nn.Linear(20, 10)
    project_after_step(layer, optimizer := torch.optim.SGD(layer.parameters()), 5, 2, method="clip")
    before = layer.weight.clone()
    with Rounding():
        optimizer.step()
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize(("rank", "decompositions"), [(24, 0), (400, 1)])
def test_a_burst_in_many_directions_is_clipped_exactly_only_if_wider_blocks_fail(rank, decompositions):
    layer = nn.Linear(400, 410, bias=False)
    project_after_step(layer, optimizer := torch.optim.SGD(layer.parameters(), 1.0), 2, 2, method="clip")
    layer.weight.grad = torch.randn(410, rank) @ torch.randn(rank, 400) / 100
    left, values, right = torch.linalg.svd(layer.weight.detach() - layer.weight.grad, full_matrices=False)
    with mock.patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh:
        optimizer.step()
    assert eigh.call_count == decompositions
    assert torch.linalg.matrix_norm(layer.weight, 2) <= 2 * 1.02
    if not decompositions:
        assert (layer.weight - (exact := left * values.clamp(max=2) @ right)).norm() < 0.1 * exact.norm()
