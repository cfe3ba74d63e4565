"""Every callback and mixin under every Trainer set-up. Each test is a row of docs/compatibility.md."""

from contextlib import nullcontext

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from methods import Method, each_constraint, each_method
from setups import assert_works
from torch import nn
from training import Steps, assert_identical, loader, loss_of, small_cnn, trainer

import lipreg
from lipreg.constraints import normalize_spectrum, project_after_step

pytestmark = pytest.mark.filterwarnings("ignore:The first projection")


def refused_by_penalty(method):
    return pytest.raises(ValueError, match="Use a mixin") if method.export is lipreg.Penalty else nullcontext()


@each_method
@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 3},
        {"gradient_clip_val": 0.1},
        {"precision": "bf16-mixed"},
        {"precision": "64-true"},
        {"fast_dev_run": 3},
    ],
    ids=str,
)
def test_trainer_options(method, options):
    assert_works(method, **options)


@each_method
def test_bfloat16_weights(method):
    if method.export is lipreg.SpectralNormalization:
        with pytest.raises(ValueError, match=r"needs float32 or float64 weights.*bf16-mixed"):
            assert_works(method, precision="bf16-true")
    else:
        assert_works(method, precision="bf16-true")


@each_method
def test_manual_optimization_with_two_optimizers(method):
    class Alternating(Steps):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters(), self.lr) for part in (self.net[:3], self.net[3:])]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    self.manual_backward(self.loss(batch))
                    optimizer.step()

    with refused_by_penalty(method):
        assert_works(method, Alternating, precision="bf16-mixed")


@each_method
def test_lbfgs(method):
    class QuasiNewton(Steps):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.05, max_iter=3, history_size=3)

    with refused_by_penalty(method):
        assert_works(method, QuasiNewton, max_epochs=1)


@each_method
@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_that_skips_steps(method, fused):
    class Overflowing(Steps):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr, fused=fused)

        def direction(self):
            return (self.net[6].weight / self.net[6].weight.norm()).detach()

        def training_step(self, batch, batch_idx):
            self.before = self.direction()
            return self.loss(batch) * (torch.inf if batch_idx % 3 == 1 else 1)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            skipped = torch.allclose(self.direction(), self.before)
            assert skipped == (batch_idx % 3 == 1)

    def plugins():
        return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))

    assert_works(method, Overflowing, fresh=lambda: {"plugins": plugins()})


@each_method
@pytest.mark.parametrize("whole", [False, True], ids=["network", "module"])
def test_torch_compile(method, whole):
    def compiled(model):
        torch.compiler.reset()
        if whole:
            return torch.compile(model, backend="aot_eager")
        model.net.compile(backend="aot_eager")
        return model

    assert_works(method, prepare=compiled, max_epochs=1)


@each_method
def test_layers_built_in_configure_model(method):
    class Deferred(Steps):
        def __init__(self):
            super().__init__(nn.Identity())

        def configure_model(self):
            self.net = small_cnn()

    assert_works(method, Deferred)


@each_method
def test_the_pytorch_lightning_trainer(method):
    assert_works(method, package=pytorch_lightning)


@each_method
@pytest.mark.parametrize(
    "averaging",
    [
        lambda: EMAWeightAveraging(decay=0.8),
        lambda: EMAWeightAveraging(decay=0.8, use_buffers=False),
        lambda: StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1),
    ],
    ids=["ema", "ema-without-buffers", "swa"],
)
def test_weight_averaging(method, averaging):
    assert_works(method, fresh=lambda: {"callbacks": [averaging()]}, max_epochs=3)


@each_method
def test_lr_find_is_constrained_and_leaves_no_trace(method):
    class Watched(Steps):
        def training_step(self, batch, batch_idx):
            if method.is_constraint:  # one free step at this rate would take any of the norms past 3
                assert torch.linalg.matrix_norm(self.net[6].weight, callbacks[0].p) < 2
            return self.loss(batch)

    tuned, plain, callbacks = method.module(Watched), method.module(), method.callbacks()
    tuning = trainer(*callbacks)
    Tuner(tuning).lr_find(
        tuned, loader(), min_lr=1, max_lr=2, num_training=5, early_stop_threshold=None, update_attr=False
    )
    tuning.fit(tuned, loader())
    trainer(*method.callbacks()).fit(plain, loader())
    assert_identical(tuned, plain)


@each_method
def test_a_second_fit(method):
    model, callbacks = method.module(), method.callbacks()
    twice = trainer(*callbacks, max_epochs=1)
    twice.fit(model, loader(), loader())
    first = twice.optimizers[0]
    twice.fit_loop.max_epochs = 2
    twice.fit(model, loader(), loader())
    assert not first._optimizer_step_post_hooks | twice.optimizers[0]._optimizer_step_post_hooks
    assert twice.global_step == 14
    if method.is_constraint:
        assert callbacks[0].state_dict()["steps"] == 14
        method.assert_feasible(model.state_dict(), callbacks[0])


@each_method
@pytest.mark.parametrize("validates", [False, True])
def test_resuming_is_bit_identical_to_not_stopping(method, validates):
    data = (loader(), loader(8) if validates else None)
    whole, resumed = method.module(), method.module()
    trainer(*method.callbacks(), max_epochs=3).fit(whole, *data)
    trainer(*method.callbacks(), ModelCheckpoint(".", "stopped"), max_epochs=1).fit(method.module(), *data)
    torch.manual_seed(1)
    trainer(*method.callbacks(), max_epochs=3).fit(resumed, *data, ckpt_path="stopped.ckpt", weights_only=True)
    assert_identical(resumed, whole)


@each_method
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_standalone_evaluation_leaves_the_weights_alone(method, stage):
    model = method.module()
    (ours,) = getattr(trainer(*method.callbacks()), stage)(model, loader(), verbose=False)
    (plain,) = getattr(trainer(), stage)(Method().module(), loader(), verbose=False)
    assert_identical(model, Method().module())
    assert ours["val/loss"] == plain["val/loss"]


@each_constraint
def test_fabric_and_a_plain_loop_equal_the_trainer(method):
    in_trainer = method.module()
    trainer(*method.callbacks(), max_epochs=1).fit(in_trainer, loader())
    constrain = project_after_step if "bound" in method.arguments else normalize_spectrum
    for fabric in (None, L.Fabric(accelerator="cpu")):
        model = network = small_cnn()
        optimizer = torch.optim.Adam(model.parameters(), Steps.lr)
        if fabric:
            model, optimizer = fabric.setup(model, optimizer)
        with constrain(model, optimizer, **method.arguments):
            for batch in loader():
                optimizer.zero_grad()
                (fabric.backward if fabric else torch.Tensor.backward)(loss_of(model, batch))
                optimizer.step()
        assert_identical(network, in_trainer.net)
