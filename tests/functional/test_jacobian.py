import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lipreg.functional import jacobian_forward, jacobian_penalty


def by_loop(model, x):
    """Each sample's explicit Jacobian."""
    jacobians = [torch.autograd.functional.jacobian(model, s[None], create_graph=True) for s in x]
    return sum(jacobian.square().sum() for jacobian in jacobians) / len(x)


def network(outputs=3, middle=None):
    torch.manual_seed(0)
    layers = [nn.Conv1d(2, 3, 2), middle or nn.Identity(), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(9, outputs)).double()


def batch(samples=4):
    return torch.randn(samples, 2, 4, dtype=torch.float64)


@given(outputs=st.integers(1, 7), spare=st.integers(0, 2), samples=st.integers(1, 3))
def test_value_and_gradient_are_exact_with_a_direction_per_output(outputs, spare, samples):
    model, x = network(outputs), batch(samples)
    logits, value = jacobian_forward(model, x, outputs + spare)
    expected = by_loop(model, x)
    torch.testing.assert_close(logits, model(x))
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, list(model.parameters()), materialize_grads=True) for v in (value, expected))
    )
    torch.testing.assert_close(jacobian_forward(model, torch.cat([x, x]), outputs)[1], value)


@pytest.mark.parametrize("projections", [1, 2, 4])
def test_value_and_gradient_are_unbiased(projections):
    model, x = network(5), batch()
    weight = model[-1].weight
    weight.data *= torch.tensor([[1.0], [4.0], [0.1], [2.0], [0.5]])
    value = jacobian_forward(model, x.repeat(10_000, 1, 1), projections)[1]
    expected = by_loop(model, x)
    assert value.item() == pytest.approx(expected.item(), rel=0.01)
    gradient, expected_gradient = (torch.autograd.grad(v, weight)[0] for v in (value, expected))
    assert (gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()


def test_train_mode_batch_norm_does_not_cancel_and_runs_once():
    model, x = network(middle=nn.BatchNorm1d(3)), batch(16)
    values = [jacobian_forward(model, x)[1].item() for _ in range(200)]
    assert model[1].num_batches_tracked == 200
    expected = torch.autograd.functional.jacobian(model, x).square().sum().item() / len(x)
    assert sum(values) / len(values) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_measures_without_gradients(mode):
    model, x = network(), batch()
    with mode():
        logits, value = jacobian_forward(model, x.clone(), 3)
    assert not logits.requires_grad
    assert not value.requires_grad
    torch.testing.assert_close(value, by_loop(model, x))


def test_inputs_are_left_alone():
    x = batch()
    before = x.clone()
    jacobian_forward(nn.Sequential(nn.ReLU(inplace=True), network()), x)[1].backward()
    assert torch.equal(x, before)
    assert not x.requires_grad


def test_the_loss_still_reaches_what_made_the_inputs():
    model, x = network(), batch().requires_grad_()
    logits, _ = jacobian_forward(model, 2 * x)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (logits, model(2 * x))))


def test_a_generator_replaces_the_global_random_state():
    model, x = network(), batch()
    state = torch.get_rng_state()
    first, again, other = (
        jacobian_forward(model, x, 2, generator=torch.Generator().manual_seed(seed))[1] for seed in (0, 0, 1)
    )
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def test_float16_stays_finite():
    model = nn.Linear(64, 1, bias=False).half()
    nn.init.constant_(model.weight, 300.0)
    value = jacobian_forward(model, torch.zeros(8, 64).half())[1]
    value.backward()
    assert value == 64 * 300.0**2
    assert (model.weight.grad == 600).all()


def test_bad_arguments_are_named():
    x = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(TypeError, match="int64 have no Jacobian"):
        jacobian_forward(nn.Embedding(3, 2), torch.tensor([[0, 1]]))
    with pytest.raises(ValueError, match="requires_grad_"):
        jacobian_penalty(2 * x, x.detach())
    for projections in (0, 1.5):
        with pytest.raises(ValueError, match="positive integer"):
            jacobian_penalty(2 * x, x, projections)


def test_samples_are_counted_in_the_outputs_when_time_comes_first():
    rnn, x = nn.GRU(3, 2), torch.randn(7, 4, 3, requires_grad=True)
    expected = by_loop(lambda batch: rnn(batch.transpose(0, 1))[0][-1], x.transpose(0, 1))
    torch.testing.assert_close(jacobian_penalty(rnn(x)[0][-1], x, projections=2), expected)
