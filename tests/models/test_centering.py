import pytest
import torch

from lipreg import lipschitz_bound
from lipreg.models import MLP, Center


@pytest.mark.parametrize("sizes", [(20,), (1, 19), (0, 7, 0, 3, 10)])
def test_the_mean_is_that_of_all_training_rows_however_they_are_batched(sizes):
    x, center = torch.randn(20, 3) + 5, Center(3)
    for batch in x.split(sizes):
        center(batch)
    center.eval()(x + 100)
    torch.testing.assert_close(center(x), x - x.mean(0))


def test_the_gradient_passes_unchanged():
    x = torch.randn(4, 3, requires_grad=True)
    Center(3)(x).sum().backward()
    assert torch.equal(x.grad, torch.ones(4, 3))


def test_a_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"needs a \(batch, 3\) input"):
        Center(3)(torch.zeros(2, 1))


def test_a_centred_mlp_keeps_its_layer_names_its_bound_and_its_mean():
    x = torch.randn(8, 2, 3) + 5
    plain, centred, loaded = (MLP((2, 3), 2, hidden=(4,), center=center) for center in (False, True, True))
    assert not centred.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
    centred(x)
    assert lipschitz_bound(centred, x + 1, 2).upper == pytest.approx(lipschitz_bound(plain, x, 2).upper)
    loaded.load_state_dict(centred.state_dict())
    torch.testing.assert_close(loaded.eval()(x), plain(x - x.mean(0)))
