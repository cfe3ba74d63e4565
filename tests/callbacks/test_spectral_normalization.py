"""The callback against torch's parametrization, inside a Trainer."""

import pytest
import torch
from training import Plain, loader, small_cnn, trainer
from twins import parametrized_twin, weights_of

from lipreg import SpectralNormalization
from lipreg.constraints import normalize_spectrum


class Automatic(Plain):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3, eps=1e-4)


class Manual(Automatic):
    def __init__(self, network):
        super().__init__(network)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(optimizer, 0.1, "norm")
        optimizer.step()


@pytest.mark.parametrize(("module", "clip"), [(Automatic, None), (Automatic, 0.1), (Manual, None)])
def test_the_published_method_follows_torch_over_200_steps(module, clip):
    ours, settings = module(small_cnn().double()), {"iterations": 1, "conv": "reshape"}
    with normalize_spectrum(ours, ours.configure_optimizers(), **settings) as handle:
        theirs = parametrized_twin(ours, handle)
    callback = SpectralNormalization(**settings)
    callback.load_state_dict(handle.state_dict())
    options = {"max_epochs": 10, "precision": "64-true", "gradient_clip_val": clip}
    trainer(callback, **options).fit(ours, loader(160), loader(8))
    trainer(**options).fit(theirs, loader(160))
    torch.testing.assert_close(weights_of(ours.net), weights_of(theirs.net), rtol=0, atol=1e-10)
