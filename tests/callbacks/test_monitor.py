import copy
import random
import re
from collections import defaultdict

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import gathered, on_two_ranks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from lipreg import ComplexityMonitor, LipschitzProjection, SpectralNormalization
from lipreg.callbacks import dashboard
from lipreg.functional import complexity

X = torch.randn(24, 2, 4, generator=torch.Generator().manual_seed(1))
Y = X[:, 0, :3].argmax(1)


class Steps:
    """Has no `forward`, as many a user's module."""

    def __init__(self, *middle, lr=0.1):
        super().__init__()
        self.save_hyperparameters({"lr": lr, "schedule": {"milestones": [1, 2]}})
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv1d(2, 3, 2), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(9, 3))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class Model(Steps, L.LightningModule):
    pass


class OtherPackage(Steps, pytorch_lightning.LightningModule):
    pass


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        self.series = defaultdict(list)

    def log_metrics(self, metrics, step):
        for tag, value in metrics.items():
            self.series[tag].append((step, value))

    def log_hyperparams(self, params):
        pass

    def steps(self, tag):
        return [step for step, _ in self.series[tag]]

    def last(self):
        return {tag: points[-1][1] for tag, points in self.series.items() if tag.startswith(("compl", "operator"))}


def loader(batch_size=8, **options):
    return DataLoader(TensorDataset(X, Y), batch_size, **options)


def trainer(*callbacks, package=L, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "max_epochs": 2, "logger": Recorder(), "callbacks": list(callbacks)}
    return package.Trainer(**defaults | quiet | options)


def fit(model, monitor=None, data=None, validation=None, **options):
    runner = trainer(monitor or ComplexityMonitor(), **options)
    runner.fit(model, loader() if data is None else data, validation)
    return runner.logger


def expected(model, rows=slice(None), **options):
    totals, norms = complexity(model, [(X[rows], Y[rows])] if rows else [], module=model.net, **options)
    tags = {f"complexity/{name}": value for name, value in totals.items()}
    tags |= {f"operator_norm_{norm}/{name}": value for norm in norms for name, value in norms[norm].items()}
    return pytest.approx(tags, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("validation", [None, loader()], ids=["no validation", "validation"])
@pytest.mark.parametrize(("kind", "package"), [(Model, L), (OtherPackage, pytorch_lightning)])
def test_it_logs_once_an_epoch_beside_the_models_own_values(kind, package, validation):
    model = kind(nn.BatchNorm1d(3))
    logger = fit(model, validation=validation, package=package, accumulate_grad_batches=2)
    assert logger.last() == expected(model)
    assert all(logger.steps(tag) == logger.steps("loss") == [1, 3] for tag in logger.last())


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_a_standalone_evaluation_returns_the_totals(stage):
    model, runner = Model(), trainer(ComplexityMonitor())
    (results,) = getattr(runner, stage)(model, loader(), verbose=False)
    assert runner.logger.last() == expected(model)
    assert results["complexity/jacobian"] == pytest.approx(runner.logger.last()["complexity/jacobian"])
    assert all(len(runner.logger.steps(tag)) == 1 for tag in runner.logger.last())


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


class Keyed(Model):
    def training_step(self, batch, batch_idx):
        return super().training_step((batch["image"], batch["label"]), batch_idx)


KEYED = DataLoader([{"image": x, "label": y} for x, y in zip(X, Y, strict=True)], 8)


def test_a_model_that_it_cannot_feed_gets_the_weight_measures_and_advice():
    with pytest.warns(UserWarning, match="only the weight measures.*dict.*unpack="):
        logger = fit(model := Keyed(), data=KEYED)
    assert logger.last() == expected(model, rows=None)
    logger = fit(model, ComplexityMonitor(unpack=lambda batch: (batch["image"], batch["label"])), KEYED)
    assert logger.last() == expected(model)
    with pytest.raises(KeyError, match="pixels"):
        fit(model, ComplexityMonitor(unpack=lambda batch: batch["pixels"]), KEYED)


def test_integer_inputs_get_all_but_the_jacobian():
    model = Model()
    model.net = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3))
    with pytest.warns(UserWarning, match="integer inputs have no Jacobian"):
        values = fit(model, data=DataLoader(TensorDataset(Y, Y), 8)).last()
    assert "complexity/margin" in values
    assert "complexity/jacobian" not in values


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


@pytest.mark.parametrize("default_hp_metric", [True, False])
def test_the_event_file_holds_the_dashboard(default_hp_metric):
    logger = TensorBoardLogger(".", default_hp_metric=default_hp_metric)
    constraints = LipschitzProjection(1.5, "inf", layers="Linear"), SpectralNormalization(layers="Conv1d")
    runner = trainer(ComplexityMonitor(), *constraints, logger=logger)
    runner.fit(model := Model(), loader(), loader())
    events = EventAccumulator(logger.log_dir).Reload()

    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith(("compl", "operator"))]
    assert {tag: events.Scalars(tag)[-1].value for tag in tags} == expected(model)
    assert [event.step for event in events.Scalars("complexity/l2")] == [2, 5]
    assert events.Images("complexity/norm_by_layer")[0].width > 500
    assert dashboard.constraint_bounds(runner) == {"l1": {}, "l2": {"net.0": 1.0}, "linf": {"net.3": 1.5}}

    (layout,) = events.Tensors("custom_scalars__config__")
    categories = Layout.FromString(layout.tensor_proto.string_val[0]).category
    patterns = [pattern for category in categories for chart in category.chart for pattern in chart.multiline.tag]
    assert all(sum(bool(re.match(pattern, tag)) for pattern in patterns) == 1 for tag in tags)

    hparams = events.PluginTagToContent("hparams")
    experiment = metadata.parse_experiment_plugin_data(hparams[metadata.EXPERIMENT_TAG])
    assert {"complexity/l2", "val/loss"} <= {metric.name.tag for metric in experiment.metric_infos}
    settings = metadata.parse_session_start_info_plugin_data(hparams[metadata.SESSION_START_INFO_TAG]).hparams
    assert (settings["lr"].number_value, settings["bound"].string_value) == (0.1, "1.5, 1.0")
    assert settings["schedule/milestones"].string_value == "[1, 2]"


@pytest.mark.parametrize("layers", [2, 100])
def test_the_figure_shows_norms_and_bounds(layers):
    norms = {f"$\\layer{index}$": 1.0 + index for index in range(layers)}
    figure = dashboard.norms_figure({"l1": norms, "l2": norms}, {"l2": {"$\\layer1$": 3.0}})
    figure.savefig("figure.png")
    free, bounded = figure.axes
    assert [bar.get_height() for bar in bounded.patches] == list(norms.values())
    assert bounded.collections[0].get_segments()[0].tolist() == [[0.5, 3.0], [1.5, 3.0]]
    assert not free.collections
    assert len(bounded.get_xticklabels()) < 20
