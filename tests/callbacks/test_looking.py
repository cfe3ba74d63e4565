"""Saving and validating see settled weights, and leave the training as it would have been."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from methods import each_constraint
from training import Plain, assert_identical, loader, trainer

from lipreg import LipschitzProjection, SpectralNormalization

pytestmark = pytest.mark.filterwarnings("ignore:The first projection")


class SavingInMidStep(Plain):
    """Saves where the handler of SLURM's requeue signal may."""

    def on_before_backward(self, loss):
        self.trainer.save_checkpoint(f"saved/forward{self.global_step}.ckpt")

    def on_before_optimizer_step(self, optimizer):
        self.trainer.save_checkpoint(f"saved/backward{self.global_step}.ckpt", weights_only=True)


@each_constraint
@pytest.mark.parametrize("averaged", [False, True])
def test_neither_checkpoints_nor_validation_change_the_training(method, averaged):
    def callbacks():
        return [*method.callbacks(), *[EMAWeightAveraging(decay=0.5)] * averaged]

    watched, unwatched, ours = SavingInMidStep(), Plain(), callbacks()
    saver = ModelCheckpoint("saved", every_n_train_steps=3, save_top_k=-1)
    options = {"max_epochs": 1, "num_sanity_val_steps": 0}
    trainer(*ours, saver, val_check_interval=2, **options).fit(watched, loader(40), loader(8))
    trainer(*callbacks(), **options).fit(unwatched, loader(40))
    assert_identical(watched, unwatched)
    paths = list(Path("saved").iterdir())
    assert len(paths) == 11
    for path in paths:
        if (
            "relative" not in method.arguments or "0.ckpt" not in path.name
        ):  # no size, so no starting norm, is known yet
            method.assert_feasible(torch.load(path, weights_only=True)["state_dict"], ours[0])


def test_a_checkpoints_state_belongs_to_its_settled_weights():
    class Remembering(Plain):
        def on_train_batch_end(self, *_):
            self.raw = self.net[6].weight.detach() * callback.state_dict()["layers"]["net.6"]["gain"]

    model, callback = Remembering(), SpectralNormalization(iterations=1)
    trainer(callback, ModelCheckpoint(".", "saved", every_n_train_steps=3), max_steps=3).fit(model, loader())
    saved = torch.load("saved.ckpt", weights_only=True)
    gain = saved["callbacks"][callback.state_key]["layers"]["net.6"]["gain"]
    torch.testing.assert_close(saved["state_dict"]["net.6.weight"] * gain, model.raw)


def test_an_edit_during_a_validation_is_kept():
    class Editing(Plain):
        def on_validation_epoch_end(self):
            self.net[3].weight.data.fill_(0.001)

        def on_train_batch_start(self, batch, batch_idx):
            assert (self.net[3].weight == 0.001).all() == (batch_idx == 4)

    trainer(LipschitzProjection(0.5, 2), val_check_interval=4, max_epochs=1, num_sanity_val_steps=0).fit(
        Editing(), loader(), loader(8)
    )


def test_a_module_with_its_own_state_dict_saves_settled_weights_and_the_constraints_state():
    class Own(Plain):
        def state_dict(self):
            return self.net.state_dict(prefix="net.")

    callback = SpectralNormalization(iterations=1)
    trainer(callback, ModelCheckpoint(".", "saved", every_n_train_steps=3), max_steps=3).fit(Own(), loader())
    saved = torch.load("saved.ckpt", weights_only=True)
    assert torch.linalg.matrix_norm(saved["state_dict"]["net.6.weight"], 2).item() == pytest.approx(1, rel=1e-5)
    assert saved["callbacks"][callback.state_key]["steps"] == 3
