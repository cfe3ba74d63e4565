"""What both constraint callbacks promise about the weights that anyone sees."""

import copy
import pickle
import random
import signal
import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning, OnExceptionCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from reference import true_norm
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from training import Plain, assert_identical, loader, small_cnn_like, trainer, true_norms

from lipreg import LipschitzProjection, SpectralNormalization

pytestmark = pytest.mark.filterwarnings("ignore:The first projection")

CALLBACKS = {"projection": lambda: LipschitzProjection(1, 2), "spectral": SpectralNormalization}
each = pytest.mark.parametrize("make", CALLBACKS.values(), ids=CALLBACKS)


def worst_norm(state):
    return max(true_norms(small_cnn_like(state, "net."), 2, "036").values())


class Digits(Plain):
    """Records the true norms at each validation."""

    def __init__(self, kind, optimizer):
        convolutions = [nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 8, 3, 2, 1), nn.ReLU()]
        dense = [nn.Flatten(), nn.Linear(128 if kind == "cnn" else 64, 64), nn.ReLU(), nn.Linear(64, 10)]
        super().__init__(nn.Sequential(*convolutions * (kind == "cnn"), *dense))
        self.optimizer, self.seen = optimizer, []

    def configure_optimizers(self):
        return self.optimizer(self.parameters())

    def on_validation_start(self):
        self.seen.append(self.norms())

    def norms(self):
        norms, x = [], torch.zeros(1, 1, 8, 8)
        for layer in copy.deepcopy(self.net):
            if hasattr(layer, "weight"):
                norms.append(true_norm(layer, 2, x.shape[1:]))
            x = layer(x)
        return norms


@each
@pytest.mark.parametrize("kind", ["mlp", "cnn"])
@pytest.mark.parametrize("optimizer", [lambda p: torch.optim.Adam(p, 0.01), lambda p: torch.optim.SGD(p, 0.3, 0.9)])
def test_true_norms_are_within_one_percent_on_real_data(make, kind, optimizer):
    x, y = load_digits(return_X_y=True)
    data = DataLoader(TensorDataset(torch.tensor(x).float().view(-1, 1, 8, 8) / 8 - 1, torch.tensor(y)), 64)
    model, callback = Digits(kind, optimizer), make()
    saver = ModelCheckpoint("saved", save_top_k=-1, every_n_train_steps=17, save_weights_only=True)
    trainer(saver, callback, val_check_interval=10, limit_val_batches=1).fit(model, data, data)
    sanity_check, *seen = model.seen
    for path in Path("saved").iterdir():
        model.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
        seen.append(model.norms())
    assert len(seen) == 7
    assert max(map(max, [sanity_check, *seen])) <= 1.01
    assert min(map(min if isinstance(callback, SpectralNormalization) else max, seen)) >= 0.99


@each
@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 2}, {"train_time_interval": timedelta(microseconds=1)}])
def test_every_checkpoint_is_feasible(make, when, weights_only):
    saver = ModelCheckpoint("saved", save_top_k=-1, save_weights_only=weights_only, **when)
    trainer(saver, make(), max_epochs=1).fit(Plain(), loader())
    norms = [worst_norm(torch.load(path, weights_only=True)["state_dict"]) for path in Path("saved").iterdir()]
    assert max(norms) == pytest.approx(1, abs=1e-4)


@each
def test_a_checkpoint_that_the_user_saves_in_mid_epoch_is_feasible(make):
    class Saving(Plain):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.save_checkpoint(f"{batch_idx}.ckpt", weights_only=True)

    trainer(make(), max_epochs=1).fit(Saving(), loader())
    norms = [worst_norm(torch.load(f"{index}.ckpt", weights_only=True)["state_dict"]) for index in range(7)]
    assert max(norms) == pytest.approx(1, abs=1e-4)


@each
def test_the_summary_is_printed_once_and_warns_of_several_optimizers(make, caplog):
    class Gan(Plain):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters()) for part in (self.net[:3], self.net[3:])]

    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        trainer(make()).fit(Gan(), loader(), loader())
    (summary,) = {record for record in caplog.records if "keeps the l2 norm" in record.message}
    assert "2 Conv2d" in summary.message
    assert "GAN's generator" in summary.message


@each
def test_a_second_fit_goes_on_from_the_first_and_a_new_model_starts_afresh(make):
    class Stateless(Plain):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3)

    once, twice, other, callback = Stateless(), Stateless(), Stateless(), make()
    trainer(make(), max_epochs=2).fit(once, loader())
    for _ in range(2):
        trainer(callback, max_epochs=1).fit(twice, loader())
    trainer(callback, max_epochs=2).fit(other, loader())
    assert_identical(twice, once)
    assert_identical(other, once)


@each
def test_after_fit_the_model_is_plain_and_the_callback_can_be_copied(make):
    model, callback = Plain(), make()
    (fitted := trainer(callback)).fit(model, loader())
    fitted.save_checkpoint("model.ckpt")
    assert b"lipreg" not in pickle.dumps(model)
    assert_identical(Plain.load_from_checkpoint("model.ckpt", weights_only=True), model)
    for other in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
        trainer(other).fit(again := Plain(), loader())
        assert_identical(again, model)


def test_two_callbacks_share_a_model_but_not_a_weight():
    model, pair = Plain(), [LipschitzProjection(0.5, 2, layers=name) for name in ("Linear", "Conv2d")]
    trainer(*pair).fit(model, loader())
    assert worst_norm(model.state_dict()) == pytest.approx(0.5, rel=1e-3)
    with pytest.raises(ValueError, match=r"'net\.6' is under two constraints"):
        trainer(pair[0], SpectralNormalization()).fit(model, loader())
    trainer(SpectralNormalization()).fit(model, loader())  # the failed fit let go of the weights
    assert worst_norm(model.state_dict()) == pytest.approx(1, rel=1e-3)


@each
@pytest.mark.parametrize("strategy", [DeepSpeedStrategy, FSDPStrategy])
def test_unsupported_strategies_are_refused_at_setup(make, strategy):
    refusing = trainer(callback := make())
    refusing._accelerator_connector.strategy = object.__new__(strategy)  # a real one needs a GPU
    with pytest.raises(ValueError, match=f"does not support {strategy.__name__}"):
        callback.setup(refusing, Plain(), "fit")


class Interrupter(L.Callback):
    """Raises KeyboardInterrupt at a chosen function call or return, counted from the start of training."""

    def __init__(self, moment):
        self.remaining = moment

    def on_train_start(self, *_):
        sys.setprofile(self.count)

    def on_train_end(self, *_):
        sys.setprofile(None)

    def count(self, frame, event, argument):
        if "lipreg" in frame.f_code.co_filename or "optim" in frame.f_code.co_filename:
            self.remaining -= 1
            if self.remaining == 0:
                raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@each
def test_none_of_300_interrupts_leaves_a_model_or_checkpoint_outside_its_constraint(make, monkeypatch):
    class Violent(Plain):
        example_input_array = property(lambda self: torch.zeros(1, 1, 6, 6))
        lr = 0.5

    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Lightning ignores Ctrl-C from the first one on
    monkeypatch.setattr("lipreg.norms.lanczos._STEPS_TO_CONVERGE", 12)  # ample here, and keeps settling from crowding
    trainer(make(), counter := Interrupter(-1), max_epochs=1).fit(Violent(), loader(16))
    interrupts, moments = 0, random.Random(0)
    while interrupts < 300:
        model, interrupter = Violent(), Interrupter(moments.randrange(1, -counter.remaining))
        try:
            trainer(OnExceptionCheckpoint("."), make(), interrupter, max_epochs=1).fit(model, loader(16))
        except SystemExit:
            interrupts += 1
            saved = torch.load("on_exception.ckpt", weights_only=True)["state_dict"]
            Path("on_exception.ckpt").unlink()
            torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=0)
            assert worst_norm(saved) <= 1.01
        finally:
            sys.setprofile(None)
            torch.set_grad_enabled(True)  # torch's optimizers turn it off without a context manager


@each
def test_optimizers_that_are_replaced_during_fit_are_followed(make):
    class Stateless(Plain):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3)

    class Replacing(Stateless):
        def on_train_epoch_start(self):
            self.former = self.trainer.optimizers[0]
            self.trainer.strategy.setup_optimizers(self.trainer)

        def on_train_batch_end(self, *_):
            assert not self.former._optimizer_step_post_hooks

    models = Stateless(), Replacing()
    for model in models:
        trainer(make()).fit(model, loader())
    assert_identical(*models)


def test_a_head_that_is_replaced_between_fits_starts_afresh():
    model, callback = Plain(), LipschitzProjection(1, 2, relative=True)
    trainer(callback, max_epochs=1).fit(model, loader())
    model.net[6] = nn.Linear(36, 5)
    expected = callback.bounds | {"net.6": true_norm(model.net[6], 2, (36,))}
    trainer(callback, max_epochs=1).fit(model, loader())
    assert callback.bounds == pytest.approx(expected, rel=1e-4)


@each
def test_pruning_a_constrained_layer_is_refused_with_the_reason(make):
    pruning = ModelPruning("l1_unstructured", parameter_names=["weight"])
    with pytest.raises(RuntimeError, match=r"'net\.0' was pruned or parametrized while under a constraint"):
        trainer(make(), pruning).fit(Plain(), loader())


@each
def test_an_example_that_the_models_hooks_prepare_is_not_fed_raw(make):
    class Converting(Plain):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch.float() if torch.is_tensor(batch) else batch

    model = Converting()
    model.example_input_array = torch.zeros(1, 1, 6, 6, dtype=torch.uint8)
    trainer(make(), enable_model_summary=True, max_epochs=1).fit(model, loader())
    assert worst_norm(model.state_dict()) == pytest.approx(1, rel=1e-2)
