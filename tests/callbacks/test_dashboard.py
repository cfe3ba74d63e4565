import re

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from monitoring import Model, expected, loader, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata
from torch import nn
from torch.nn import functional as F

from lipreg import ComplexityMonitor, L2Mixin, LipschitzProjection, SpectralNormalization
from lipreg.callbacks import dashboard
from lipreg.callbacks.penalty import Penalty


class Silent(L.LightningModule):
    """Saves no hyperparameters and logs nothing."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(8, 3))

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class ByStep(L2Mixin, Silent):
    l2_weight = 0.1

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        logits, penalty = self.penalized_forward(batch[0])
        self.log("train_loss", loss := F.cross_entropy(logits, batch[1]))
        return loss + penalty


def fitted(model, *callbacks, default_hp_metric=True, **options):
    logger = TensorBoardLogger(".", default_hp_metric=default_hp_metric)
    runner = trainer(*callbacks or [ComplexityMonitor()], logger=logger, **options)
    runner.fit(model, loader(), loader() if isinstance(model, Model) else None)
    return runner


def read(runner):
    return EventAccumulator(runner.logger.log_dir).Reload()


def charts(events):
    """The series that each chart of the run's last layout draws, found as TensorBoard finds them."""
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[-1].tensor_proto.string_val[0])
    return {
        f"{category.title}: {chart.title}": [
            tag for tag in events.Tags()["scalars"] if any(re.match(pattern, tag) for pattern in chart.multiline.tag)
        ]
        for category in layout.category
        for chart in category.chart
    }


def hparams(events):
    content = events.PluginTagToContent("hparams")
    experiment = metadata.parse_experiment_plugin_data(content[metadata.EXPERIMENT_TAG])
    settings = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG]).hparams
    return settings, [metric.name.tag for metric in experiment.metric_infos]


def points(events, tag):
    return [(event.step, event.value) for event in events.Scalars(tag)]


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize(("kind", "samples"), [(Silent, 0), (Silent, None), (ByStep, None), (Model, None)])
def test_every_chart_has_data_and_every_measure_a_chart(kind, samples, epochs):
    events = read(fitted(kind(), ComplexityMonitor(samples=samples), max_epochs=epochs))
    drawn = charts(events)
    assert all(drawn.values())
    assert all((", by epoch: " if epochs > 1 else ", by step: ") in title for title in drawn)
    tags = [tag.removeprefix("by_epoch/") for series in drawn.values() for tag in series]
    measures = [tag for tag in events.Tags()["scalars"] if tag.startswith(("compl", "operator"))]
    assert all(tags.count(tag) == 1 for tag in measures)
    if kind is ByStep and epochs > 1:
        assert {"train_loss", "penalty/l2"} <= set(tags)
    if kind is not Model:
        assert set(hparams(events)[1]) <= set(events.Tags()["scalars"]) | {"train_loss"}


def test_the_curves_by_epoch_have_the_logged_values_and_no_others():
    events = read(fitted(Model(), max_epochs=4, check_val_every_n_epoch=2))
    for tag, epochs in (("loss", [1, 2, 3, 4]), ("val/loss", [2, 4]), ("complexity/l2", [1, 2, 3, 4])):
        values = [value for _, value in points(events, tag)]
        assert points(events, f"by_epoch/{tag}") == list(zip(epochs, values, strict=True))


@pytest.mark.parametrize("default_hp_metric", [True, False])
def test_the_event_file_holds_the_measures_the_bounds_and_the_settings(default_hp_metric):
    constraints = LipschitzProjection(1.5, "inf", layers="Linear"), SpectralNormalization(layers="Conv1d")
    events = read(fitted(model := Model(), ComplexityMonitor(), *constraints, default_hp_metric=default_hp_metric))

    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith(("compl", "operator"))]
    assert {tag: events.Scalars(tag)[-1].value for tag in tags} == expected(model)
    assert [step for step, _ in points(events, "complexity/l2")] == [2, 5]
    assert events.Images("complexity/norm_by_layer")[0].width > 500

    assert points(events, "bound_linf/net.3") == [(2, 1.5), (5, 1.5)]
    assert [series for title, series in charts(events).items() if "norm and bound" in title] == [
        ["by_epoch/operator_norm_l2/net.0", "by_epoch/bound_l2/net.0"],
        ["by_epoch/operator_norm_linf/net.3", "by_epoch/bound_linf/net.3"],
    ]

    settings, columns = hparams(events)
    assert {"complexity/l2", "val/loss"} <= set(columns)
    assert (settings["lr"].number_value, settings["bound"].string_value) == (0.1, "1.5, 1.0")
    assert settings["schedule/milestones"].string_value == "[1, 2]"


def test_testing_adds_nothing_to_the_curves_or_the_hparams():
    class Tested(Model):
        def test_step(self, batch, batch_idx):
            self.log("test/loss", 1.0)

    def shown():
        events = read(runner)
        tags = {*hparams(events)[1], *(tag for series in charts(events).values() for tag in series)}
        return {tag: points(events, tag) for tag in tags & set(events.Tags()["scalars"]) - {"hp_metric"}}

    runner = fitted(model := Tested())
    before = shown()
    runner.test(model, loader(4), verbose=False)
    assert shown() == before
    assert "complexity/jacobian" in before
    assert len(points(read(runner), "test/complexity/jacobian")) == 1


def test_the_hparams_have_the_penalty_weights_of_mixins_and_callbacks():
    assert hparams(read(fitted(ByStep())))[0]["l2_weight"].number_value == 0.1
    events = read(fitted(Silent(), ComplexityMonitor(), Penalty(lcnn=0.25, module="net")))
    assert hparams(events)[0]["lcnn_weight"].number_value == 0.25


def test_two_monitors_share_one_dashboard():
    model = Model()
    model.other = nn.Linear(2, 2)
    events = read(fitted(model, ComplexityMonitor(module="net"), ComplexityMonitor(module="other", samples=0)))
    both = ["complexity/net/l2", "complexity/other/l2"]
    assert charts(events)["Complexity, by epoch: Squared weights (L2)"] == [f"by_epoch/{tag}" for tag in both]
    assert set(both) <= set(hparams(events)[1])


def test_a_word_in_another_tag_makes_no_chart():
    tags = ["operator_norm_l1/loss_head", "test/loss", "result/test_accuracy", "acceleration", "by_epoch/val/loss"]
    assert list(dashboard.layout(tags, "step")) == ["Norms of all layers, by step"]


def test_many_bounded_layers_share_a_chart():
    layout = dashboard.layout([f"bound_l2/{index}" for index in range(100)], "step")
    assert list(layout["Training, by step"]) == ["All layers: l2 norm and bound"]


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
