import copy
import random

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from monitoring import Model, OtherPackage, X, Y, expected, fit, loader, trainer
from ranks import gathered, on_two_ranks
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from lipreg import ComplexityMonitor, LipschitzProjection
from lipreg.functional import complexity


@pytest.mark.parametrize("validation", [None, loader()], ids=["no validation", "validation"])
@pytest.mark.parametrize(("kind", "package"), [(Model, L), (OtherPackage, pytorch_lightning)])
def test_it_logs_once_an_epoch_beside_the_models_own_values(kind, package, validation):
    model = kind(nn.BatchNorm1d(3))
    logger = fit(model, validation=validation, package=package, accumulate_grad_batches=2)
    assert logger.last() == expected(model)
    assert all(logger.steps(tag) == logger.steps("loss") == [1, 3] for tag in logger.last())


@pytest.mark.parametrize(("stage", "prefix"), [("validate", "val/"), ("test", "test/")])
def test_a_standalone_evaluation_returns_the_totals_under_its_own_tags(stage, prefix):
    model, runner = Model(), trainer(ComplexityMonitor())
    (results,) = getattr(runner, stage)(model, loader(), verbose=False)
    values = runner.logger.last(prefix)
    assert values == expected(model)
    assert results[f"{prefix}complexity/jacobian"] == pytest.approx(values["complexity/jacobian"])
    assert all(len(runner.logger.steps(prefix + tag)) == 1 for tag in values)
    assert not runner.logger.last()


def test_training_is_bit_identical():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x + 0.01 * torch.randn_like(x)

    class Augmented(TensorDataset):
        def __getitem__(self, index):
            return X[index] + torch.rand(()) + np.random.rand() + random.random(), Y[index]

    def outcome(*callbacks):
        L.seed_everything(0, verbose=False)
        model = Model(nn.BatchNorm1d(3), nn.Dropout(), nn.BatchNorm1d(3).eval(), Counting())
        trainer(*callbacks, val_check_interval=2).fit(model, DataLoader(Augmented(X), 8, shuffle=True), loader())
        modes = [module.training for module in model.modules()]
        gradients = [parameter.grad for parameter in model.parameters()]
        return model.state_dict(), gradients, modes, torch.get_rng_state(), np.random.rand(), random.random()

    with pytest.warns(UserWarning, match="in eval mode"):
        torch.testing.assert_close(outcome(ComplexityMonitor()), outcome(), rtol=0, atol=0)


def test_the_sample_is_capped_and_the_same_in_every_epoch_and_run():
    series = []
    for seed, batch_size in ((0, 8), (1, 3)):
        data = loader(batch_size, shuffle=True, generator=torch.Generator().manual_seed(seed))
        series += fit(model := Model(lr=0.0), ComplexityMonitor(samples=5), data).series["complexity/lcnn"]
    values = [value for _, value in series]
    assert values == pytest.approx([values[0]] * 4)
    assert values[0] != pytest.approx(complexity(model.net, [(X, Y)]).totals["lcnn"])


def test_a_split_made_by_a_sampler_is_respected():
    logger = fit(model := Model(), data=loader(sampler=SubsetRandomSampler(range(10, 20))))
    assert logger.last() == expected(model, slice(10, 20))


def test_a_stream_is_measured_on_its_first_batch():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    logger = fit(model := Model(), data=DataLoader(Stream(), 8))
    assert logger.last() == expected(model, slice(8))


def test_a_first_batch_is_cut_to_the_samples_size():
    batches = DataLoader([(X, Y)], batch_size=None)
    assert fit(model := Model(), ComplexityMonitor(samples=5), batches).last() == expected(model, slice(5))


def test_every_n_epochs_keeps_the_first_and_the_last():
    logger = fit(Model(), ComplexityMonitor(every_n_epochs=3), loader(24), max_epochs=7)
    assert logger.steps("complexity/l2") == [0, 2, 5, 6]


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2}, {"limit_val_batches": 0}])
def test_checkpoints_and_early_stopping_can_monitor_a_total(options):
    best, stop = ModelCheckpoint(".", monitor="complexity/l2"), EarlyStopping("complexity/l2", patience=1)
    runner = trainer(stop, best, ComplexityMonitor(), logger=False, enable_checkpointing=True, max_epochs=30, **options)
    runner.fit(Model(), loader(), loader())
    assert runner.current_epoch < 30
    saved = Model()
    saved.load_state_dict(torch.load(best.best_model_path, weights_only=True)["state_dict"])
    assert best.best_model_score.item() == pytest.approx(complexity(saved).totals["l2"])


@pytest.mark.parametrize("order", [1, -1])
def test_weight_averaging_does_not_change_what_is_measured(order):
    runner = trainer(*[ComplexityMonitor(), EMAWeightAveraging()][::order], max_epochs=1)
    runner.fit(Model(), loader(), loader())
    assert runner.logger.last() == fit(Model(), max_epochs=1).last()


def test_a_resumed_run_logs_the_same_values():
    first = trainer(ComplexityMonitor(samples=5), max_epochs=1)
    first.fit(Model(), loader())
    first.save_checkpoint("half.ckpt")
    second = trainer(copy.deepcopy(first.callbacks[0]))
    second.fit(Model(), loader(), ckpt_path="half.ckpt")
    assert second.logger.last() == fit(Model(), ComplexityMonitor(samples=5)).last()


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_other_precisions(precision):
    values, reference = (fit(Model(lr=0.0), precision=each).last() for each in (precision, "32-true"))
    assert values == pytest.approx(reference, rel=0.03, abs=0.05)


@pytest.mark.parametrize(
    ("side", "steps", "samples", "used"),
    [(8, 2, None, 256), (512, 2, None, 4), (1024, 2, None, 2), (512, 100, None, 8), (512, 2, 9, 9)],
)
def test_large_inputs_get_a_sample_that_is_small_beside_the_epoch(side, steps, samples, used):
    class Images(TensorDataset):
        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            return torch.ones(()).expand(side, side), 0

    class Corner(nn.Module):
        def forward(self, x):
            seen.append(0 if self.training else len(x))
            return x[:, 0, :3]

    model, seen = Model(), []
    model.net = nn.Sequential(Corner(), nn.Linear(3, 2))
    fit(model, ComplexityMonitor(samples=samples), DataLoader(Images(), 8), max_steps=steps)
    assert sum(seen) == used


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_callbacks_see_values_beyond_the_range_of_float32(scale):
    model, runner = Model(lr=0.0), trainer(ComplexityMonitor(layers="Linear"), max_epochs=1)
    reference = (model.net[-1].weight.data.mul_(scale).double() ** 2).sum().item()
    runner.fit(model, loader())
    assert runner.callback_metrics["complexity/l2"].item() == pytest.approx(reference, rel=1e-5, abs=0)
    (results,) = runner.test(model, loader(), verbose=False)
    assert results["test/complexity/l2"] == pytest.approx(reference, rel=1e-5, abs=0)


def test_layers_and_modules_can_be_chosen():
    model = Model()
    model.other = nn.Sequential(nn.Linear(2, 2))
    runner = trainer(ComplexityMonitor(module="net", layers=nn.Linear), ComplexityMonitor(module="other", samples=0))
    runner.fit(model, loader())
    values = runner.logger.last()
    assert values["complexity/net/l2"] == pytest.approx(model.net[-1].weight.square().sum().item())
    assert values["complexity/other/l2"] == pytest.approx(model.other[0].weight.square().sum().item())
    assert {tag for tag in values if "_norm_l1" in tag} == {"operator_norm_l1/net.3", "operator_norm_l1/other.0"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": "critic"}, "no submodule 'critic'. Choose from.*net"),
        ({"module": "net.1"}, "nothing to measure in Tanh"),
        ({"module": nn.Linear(1, 1)}, "a submodule's name"),
        ({"layers": "LSTM"}, "matches no layer"),
        ({"unpack": "image"}, "a function of a batch"),
        ({"input_name": 0}, "name of an argument"),
        ({"samples": True}, "whole number"),
        ({"samples": -1}, "0 or more"),
        ({"every_n_epochs": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_refused_before_training(options, message):
    model = Model()
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, ComplexityMonitor(**options))
    assert model.net[0].weight.grad is None


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_two_ranks_log_what_one_process_would(sharded):
    class Distributed(Model):
        def configure_model(self):
            if sharded:
                from torch.distributed.fsdp import fully_shard

                for module in (self.net[0], self.net):
                    fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def train(*callbacks):
        model = Distributed(nn.BatchNorm1d(3))
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if sharded else "ddp"
        runner = trainer(
            *callbacks,
            LipschitzProjection(0.5, 2),
            devices=2,
            strategy=strategy,
            max_epochs=3,
            check_val_every_n_epoch=2,
        )
        runner.fit(model, loader(4), loader())
        values = {tag: value.item() for tag, value in runner.callback_metrics.items() if "loss" not in tag}
        return values, gathered(model.state_dict())

    ((values, state), (_, unmonitored)), ((other_values, _), _) = on_two_ranks(
        lambda: (train(ComplexityMonitor()), train())
    )
    torch.testing.assert_close(state, unmonitored, rtol=0, atol=0)
    (model := Model(nn.BatchNorm1d(3))).load_state_dict(state)
    assert values == other_values == expected(model)


def test_a_csv_logger_gets_the_values():
    logger = fit(Model(), logger=CSVLogger("."))
    assert "complexity/jacobian" in np.loadtxt(f"{logger.log_dir}/metrics.csv", str, delimiter=",")[0]
