import pytest
import torch

from lipreg import NoisyDataModule, attack, certify, lipschitz_bound
from lipreg.constraints import project_after_step
from lipreg.models import MuonWithAdamW, PatchCNN, PlainCNN, WideResNet


def test_an_orthogonal_body_has_constant_one_and_learns_a_certified_margin():
    x, y = NoisyDataModule("digits").variant(noise=0.0, seed=0).train[:300]
    x = x.view(-1, 1, 8, 8)[..., :7]  # no whole number of patches
    model = PatchCNN((1, 8, 7), 10, stages=[(2, 4, 1), (2, 16, 0)], hidden=[32], radius=1.0, temperature=0.25)
    optimizer = MuonWithAdamW(model, 0.05)
    with project_after_step(model, optimizer, 1, 2, method="orthogonal", layers="network.body.*") as handle:
        for _ in range(40):
            optimizer.zero_grad()
            model.training_step((x, y), 0).backward()
            optimizer.step()
    assert len(handle.bounds) == 4
    body = model.eval().network.body
    values = torch.linalg.svdvals(torch.autograd.functional.jacobian(body, x[:1]).view(32, 56))
    assert values[0] == pytest.approx(1, abs=1e-4)
    assert lipschitz_bound(body, x[:2], 2).upper == pytest.approx(1, abs=1e-3)
    certificate = certify(model, [(x, y)], 2)
    assert certificate.accuracy(0.5) > 0.6
    assert (certificate.radii[:20] <= attack(model, [(x[:20], y[:20])], 2, steps=10).radii).all()


@pytest.mark.parametrize("stages", [[4, 16, 1], [(4, 16)], [(0, 16, 1)], [(2, 16, -1)], [(2, 1, 0)] * 20])
def test_a_bad_stage_is_named(stages):
    with pytest.raises(ValueError, match=r"patch|depth"):
        PatchCNN((3, 8, 8), 2, stages)


@pytest.mark.parametrize("kind", [PatchCNN, PlainCNN, WideResNet])
def test_the_order_in_memory_changes_no_output(kind):
    model, x = kind((3, 8, 8), 2).eval(), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(model(x), model.network(x))
    torch.testing.assert_close(torch.vmap(model)(x[:, None])[:, 0], model.network(x))
