import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lipreg.functional import darc1_penalty, l2_penalty, lcnn_penalty, penalized_weights


def darc1_by_loop(logits):
    rows = [sample.flatten() for sample in logits]
    return max(sum(abs(row[k]) for row in rows) for k in range(len(rows[0]))) / len(rows)


def lcnn_by_loop(logits):
    return sum(z * z for sample in logits for z in sample.flatten()) / len(logits)


@pytest.mark.parametrize(("penalty", "reference"), [(darc1_penalty, darc1_by_loop), (lcnn_penalty, lcnn_by_loop)])
@given(shape=st.lists(st.integers(1, 4), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_logit_penalties_equal_a_loop_over_samples(penalty, reference, shape, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True)
    value, expected = penalty(logits), reference(logits)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(torch.autograd.grad(value, logits), torch.autograd.grad(expected, logits))
    torch.testing.assert_close(penalty(torch.cat([logits] * 3)), value)


def test_l2_counts_weights_once_and_no_biases_or_gains():
    model = nn.ModuleDict(
        {
            "conv": nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last),
            "attention": nn.MultiheadAttention(4, 2, add_bias_kv=True),
            "embedding": nn.Embedding(5, 4),
            "head": nn.Linear(4, 5),
            "norms": nn.Sequential(nn.BatchNorm2d(3), nn.LayerNorm((3, 4)), nn.RMSNorm((3, 4))),
            "unused": nn.LazyLinear(2),
        }
    )
    model.head.weight = model.embedding.weight
    weights = [
        model.conv.weight,
        model.attention.in_proj_weight,
        model.attention.out_proj.weight,
        model.head.weight,
    ]
    assert [id(w) for w in penalized_weights(model)] == [id(w) for w in weights]
    value = l2_penalty(model)
    torch.testing.assert_close(value, sum((w**2).sum() for w in weights))
    torch.testing.assert_close(list(torch.autograd.grad(value, weights)), [2 * w for w in weights])


def test_l2_has_second_derivatives():
    weights = [torch.randn(2, n, dtype=torch.float64, requires_grad=True) for n in (1, 3)]
    assert torch.autograd.gradgradcheck(lambda *w: l2_penalty(w), weights)


@pytest.mark.parametrize("penalty", [l2_penalty, lcnn_penalty])
def test_complex_values_count_by_their_magnitude(penalty):
    values = torch.randn(1, 3, dtype=torch.complex128, requires_grad=True)
    expected = (values.real**2 + values.imag**2).sum()
    for value in (penalty(values), penalty(values.conj())):
        torch.testing.assert_close(value, expected)
        torch.testing.assert_close(torch.autograd.grad(value, values)[0], 2 * values)


def test_l2_of_nothing_is_zero():
    assert l2_penalty(nn.ReLU()) == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("penalty", [l2_penalty, darc1_penalty, lcnn_penalty])
def test_half_precision_neither_overflows_nor_stalls(penalty, dtype):
    values = torch.full((512, 10), 512.0, dtype=dtype, requires_grad=True)
    value = penalty(values)
    assert value.item() == pytest.approx(penalty(values.double()).item(), rel=1e-6, abs=0)
    assert torch.autograd.grad(value, values)[0].isfinite().all()


@pytest.mark.parametrize("penalty", [darc1_penalty, lcnn_penalty])
def test_outputs_that_are_no_batch_are_refused(penalty):
    with pytest.raises(TypeError, match="returned a tuple"):
        penalty((torch.ones(2, 2),))
    for outputs in (torch.ones(()), torch.ones(0, 3)):
        with pytest.raises(ValueError, match="at least one sample"):
            penalty(outputs)
