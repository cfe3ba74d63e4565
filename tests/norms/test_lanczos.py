import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import convolutions, true_norm
from torch.nn.functional import normalize

from lipreg.norms import Convolution, Dense, Estimate, converge, refine


def started(weights):
    return [Estimate.start(Dense(), weight) for weight in weights]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 90), st.integers(-5, 5)), min_size=1, max_size=4))
def test_layers_of_any_shape_and_scale_converge_together(shapes):
    weights = [torch.randn(rows, columns) * 10.0**power for rows, columns, power in shapes]
    truth = torch.stack([torch.linalg.matrix_norm(weight, 2) for weight in weights])
    estimates = started(weights)
    assert (refine(estimates, weights, 3) <= truth * (1 + 1e-5)).all()
    torch.testing.assert_close(converge(estimates, weights), truth, rtol=5e-4, atol=0)
    values = torch.stack([estimate.value(weight) for estimate, weight in zip(estimates, weights, strict=True)])
    torch.testing.assert_close(values, truth, rtol=5e-4, atol=0)


@settings(max_examples=60)
@given(convolutions())
def test_a_convolution_converges_to_the_explicit_matrix(case):
    layer, shape = case
    weight = layer.weight.detach()
    estimate = Estimate.start(Convolution.of(layer).at(shape), weight)
    assert converge([estimate], [weight]).item() == pytest.approx(true_norm(layer, 2, shape), rel=1e-3, abs=1e-12)


def test_long_and_short_vectors_come_back_in_order():
    weights = [torch.randn(2, columns) for columns in (5, 70_000, 9000, 7, 20_000)]
    truth = torch.stack([torch.linalg.matrix_norm(weight, 2) for weight in weights])
    torch.testing.assert_close(refine(started(weights), weights, 4), truth, rtol=1e-4, atol=0)


def test_one_step_is_one_power_iteration():
    weight = torch.randn(7, 5, dtype=torch.float64)
    (estimate,) = started([weight])
    u = normalize(weight @ estimate.v, dim=0)
    v = normalize(weight.T @ u, dim=0)
    torch.testing.assert_close((refine([estimate], [weight], 1)[0], estimate.u, estimate.v), (u @ weight @ v, u, v))


def test_converging_finds_a_direction_that_the_warm_vector_lacks():
    weight = torch.diag(torch.tensor([1.0, 0, 0]))
    estimates = started([weight])
    refine(estimates, [weight], 1)
    weight[2, 2] = 1.05
    assert refine(estimates, [weight], 3).item() == pytest.approx(1)
    assert converge(estimates, [weight]).item() == pytest.approx(1.05)


def test_a_zero_weight_reads_zero_and_recovers():
    weight = torch.zeros(4, 3)
    estimates = started([weight])
    assert converge(estimates, [weight]).item() == refine(estimates, [weight], 3).item() == 0
    weight.normal_()
    torch.testing.assert_close(refine(estimates, [weight], 3)[0], torch.linalg.matrix_norm(weight, 2))
