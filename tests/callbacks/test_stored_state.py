"""Checkpoints of every format version keep resuming. Never write the stored files again: add new ones."""

from pathlib import Path

import pytest
import torch
from training import Plain, loader, trainer

from lipreg import LipschitzProjection, SpectralNormalization
from lipreg.constraints import project_after_step
from lipreg.constraints.stored import VERSION as STATE_VERSION

STORED = Path(__file__).parent / "stored"


class Stateless(Plain):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


def callbacks():
    return [
        LipschitzProjection(0.9, 2, layers="net.0", relative=True),
        SpectralNormalization(layers=["net.3", "net.6"]),
    ]


@pytest.mark.parametrize("version", range(1, STATE_VERSION + 1))
def test_a_stored_checkpoint_resumes_to_the_weights_that_its_run_reached(version):
    model = Stateless()
    trainer(*callbacks()).fit(model, loader(), ckpt_path=STORED / f"v{version}.ckpt", weights_only=True)
    reached = torch.load(STORED / f"v{version}-one-epoch-later.pt", weights_only=True)
    torch.testing.assert_close(model.state_dict(), reached, rtol=0, atol=1e-4)


def test_a_newer_format_is_refused():
    callback = SpectralNormalization()
    callback.load_state_dict({"version": STATE_VERSION + 1})
    with pytest.raises(ValueError, match="needs a newer release"):
        trainer(callback).fit(Plain(), loader())


def test_format_1_of_a_wide_clipped_layer_which_stored_no_vectors():
    layer = torch.nn.Linear(70, 80)
    handle = project_after_step(layer, optimizer := torch.optim.SGD(layer.parameters(), 0.01), 1, 2, method="clip")
    stored = {"size": (), "reference": None, "norm": None, "settled": False}
    handle.load_state_dict({"version": 1, "steps": 5, "layers": {"": stored}})
    layer(torch.randn(4, 70)).sum().backward()
    optimizer.step()
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, rel=0.02)
