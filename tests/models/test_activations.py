import numpy as np
import pytest
import torch

from lipreg.models.activations import GroupSort, HalfAbs


@pytest.mark.parametrize("group_size", [2, 3, 6])
@pytest.mark.parametrize("shape", [(5, 6), (0, 6), (2, 12, 3, 4)])
def test_sorts_neighbouring_features(group_size, shape):
    x = torch.randn(shape)
    groups = np.split(x.numpy(), shape[1] // group_size, axis=1)
    expected = np.concatenate([np.sort(group, axis=1) for group in groups], axis=1)
    assert np.array_equal(GroupSort(group_size)(x).numpy(), expected)


def test_jacobian_is_a_permutation_also_at_ties():
    x = torch.tensor([[2.0, 1.0, 0.0, 0.0, -1.0, 1e30]])
    jacobian = torch.autograd.functional.jacobian(GroupSort(), x).reshape(6, 6)
    assert torch.equal(jacobian, torch.eye(6)[[1, 0, 2, 3, 4, 5]])


def test_exported_module_gives_the_same_values():
    x = torch.randn(3, 8)
    assert torch.equal(torch.export.export(GroupSort(), (x,)).module()(x), GroupSort()(x))


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="2 or more"):
        GroupSort(1)
    with pytest.raises(ValueError, match=r"group_size=2, got shape \(4, 3\)"):
        GroupSort()(torch.zeros(4, 3))
    with pytest.raises(ValueError, match=r"HalfAbs needs .* got shape \(4,\)"):
        HalfAbs()(torch.zeros(4))


@pytest.mark.parametrize("shape", [(5, 6), (0, 6), (2, 3, 3, 4)])
def test_half_abs_folds_every_other_feature(shape):
    x = torch.randn(shape)
    expected = x.clone()
    expected[:, ::2].abs_()
    assert torch.equal(HalfAbs()(x), expected)
    assert torch.equal(torch.export.export(HalfAbs(), (x,)).module()(x), expected)


def test_half_abs_keeps_the_gradients_norm_also_at_zero():
    x = torch.tensor([[-2.0, -1.0, 0.0, 0.0, 3.0]], requires_grad=True)
    HalfAbs()(x).sum().backward()
    assert x.grad.tolist() == [[-1, 1, 1, 1, 1]]


def test_half_abs_in_a_turned_basis_sorts_pairs():
    x, turn = torch.randn(9, 2), torch.tensor([[-1.0, 1.0], [1.0, 1.0]]) / 2**0.5
    torch.testing.assert_close(HalfAbs()(x @ turn) @ turn, x.sort(1).values)
