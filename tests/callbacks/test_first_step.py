"""The monitor feeds a model as the user's step does. Each reference is torch's Jacobian of a hand-written call."""

from contextlib import nullcontext

import lightning as L
import pytest
import torch
from monitoring import Model, X, Y, expected, fit, loader, trainer
from ranks import on_two_ranks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lipreg import ComplexityMonitor, Penalty

ROWS, CONDITIONS = X.flatten(1), X[:, :, 0].sin()
pytestmark = pytest.mark.filterwarnings("error:ComplexityMonitor (logs only|leaves out the Jacobian)")


class Stepping(L.LightningModule):
    def __init__(self, net, step):
        super().__init__()
        self.net, self.step = net, step

    def training_step(self, batch):
        return self.step(self.net, batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.layer = nn.Embedding(3, 8), nn.Linear(8, 1)

    def forward(self, x, y):
        return self.layer((x * self.classes(y)).tanh())


class Field(nn.Linear):
    def forward(self, t, state):
        return super().forward(t * state).tanh()


class Gated(nn.Linear):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate[:, :1]).tanh()


def assert_measures(values, function, x, labelled):
    jacobian = torch.autograd.functional.jacobian(function, x).square().sum() / len(x)
    assert values["complexity/jacobian"] == pytest.approx(jacobian.item(), rel=1e-4)
    assert values["complexity/lcnn"] == pytest.approx(function(x).square().sum().item() / len(x), rel=1e-4)
    assert ("complexity/margin" in values) == labelled


def measured(net, step, *columns, **options):
    data = DataLoader(TensorDataset(*columns), 8)
    values = fit(Stepping(net, step), ComplexityMonitor(**options), data, max_epochs=1).last()
    assert not net._forward_pre_hooks
    return values


def test_a_conditional_critic_is_measured_on_the_real_samples():
    def step(critic, batch):
        return critic(torch.randn(8, 8), batch[1]) - critic(*batch)

    net = Critic()
    assert_measures(measured(net, step, ROWS, Y), lambda x: net(x, Y), ROWS, labelled=False)


def test_a_time_is_not_taken_from_the_labels():
    net, t = Field(8, 3), torch.tensor(0.3)
    values = measured(net, lambda net, batch: net(t, batch[0]), ROWS, Y)
    assert_measures(values, lambda x: net(t, x), ROWS[:8], labelled=False)


def test_arguments_in_another_order_than_the_batchs():
    net = Gated(8, 3)
    values = measured(net, lambda net, batch: net(batch[2], gate=batch[1]), Y, CONDITIONS, ROWS)
    assert_measures(values, lambda x: net(x, CONDITIONS), ROWS, labelled=True)


def test_an_optional_argument_that_the_step_computes_is_kept():
    net = Gated(8, 3)
    values = measured(net, lambda net, batch: net(batch[0], batch[0].cos()), ROWS, Y)
    assert_measures(values, lambda x: net(x, ROWS[:8].cos()), ROWS[:8], labelled=False)


def test_an_input_that_the_step_reshapes():
    net = nn.Linear(8, 3)
    assert_measures(measured(net, lambda net, batch: net(batch[0].flatten(1)), X, Y), net, ROWS[:8], labelled=False)


def test_a_normalization_in_the_step_is_kept_and_an_augmentation_is_not():
    net, pixels = nn.Sequential(nn.Linear(8, 3), nn.Tanh()), 100 + 30 * ROWS
    values = measured(net, lambda net, batch: net(batch[0] / 255), pixels, Y)
    assert_measures(values, net, pixels[:8] / 255, labelled=False)
    values = measured(net, lambda net, batch: net(batch[0] + torch.randn(8, 8) / 2), ROWS, Y)
    assert_measures(values, net, ROWS, labelled=True)


class Preparing(Stepping):
    """Has a `forward`, so the monitor measures the LightningModule itself, which the step is given."""

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self.step(self, batch[0]).square().mean()


@pytest.mark.parametrize("penalty_at", [None, 0, 1])
@pytest.mark.parametrize(
    "step", [lambda model, x: model.forward(x / 255), lambda model, x: model(x.div_(255))], ids=["forward", "in place"]
)
def test_a_normalization_that_a_hook_alone_would_miss(step, penalty_at):
    model, pixels = Preparing(nn.Sequential(nn.Linear(8, 3), nn.Tanh()), step), 100 + 30 * ROWS
    callbacks = [ComplexityMonitor()]
    if penalty_at is not None:  # it wraps `forward` too
        callbacks.insert(penalty_at, Penalty(jacobian=0.1))
    (runner := trainer(*callbacks, max_epochs=1)).fit(model, DataLoader(TensorDataset(pixels, Y), 8))
    assert_measures(runner.logger.last(), model.net, pixels[:8] / 255, labelled=False)
    assert "forward" not in vars(model)


def test_the_call_by_which_ddp_runs_the_step_is_not_taken_for_the_models():
    def measure():
        model = Preparing(nn.Linear(8, 3), lambda model, x: model.net(x))
        runner = trainer(ComplexityMonitor(), max_epochs=1, devices=2, strategy="ddp")
        runner.fit(model, DataLoader(TensorDataset(ROWS, Y), 8))
        return runner.callback_metrics["complexity/jacobian"].item(), model.net.weight.square().sum().item()

    for jacobian, squares in on_two_ranks(measure):
        assert jacobian == pytest.approx(squares)


def test_a_model_that_returns_its_loss_when_given_the_targets():
    class WithLoss(nn.Linear):
        def forward(self, x, y=None):
            return super().forward(x) if y is None else nn.functional.cross_entropy(super().forward(x), y)

    net = WithLoss(8, 3)
    assert_measures(measured(net, lambda net, batch: net(*batch), ROWS, Y), net, ROWS, labelled=True)


def test_sequences_with_time_on_the_first_axis_are_not_cut():
    class Pooled(nn.Linear):
        def forward(self, x):
            return super().forward(x.sum(0)).tanh()

    net, sequences = Pooled(1, 3), torch.randn(6, 300, 1) / 20
    data = DataLoader(sequences, 4, collate_fn=nn.utils.rnn.pad_sequence)
    values = fit(Stepping(net, lambda net, batch: net(batch)), data=data, max_epochs=1).last()
    assert_measures(values, lambda x: net(x.transpose(0, 1)), sequences, labelled=False)


def test_the_input_can_be_named():
    net = Gated(8, 3)
    values = measured(net, lambda net, batch: net(*batch), ROWS, CONDITIONS, input_name="gate")
    assert_measures(values, lambda gate: net(ROWS, gate), CONDITIONS, labelled=False)


def test_inputs_that_it_did_not_see_passed_are_not_guessed():
    with pytest.warns(UserWarning, match="only the weight measures.*several inputs.*unpack="):
        values = measured(net := Critic(), lambda net, batch: net.forward(*batch), ROWS, Y)
    assert "complexity/lcnn" not in values
    values = measured(net, lambda net, batch: net.forward(*batch), ROWS, Y, unpack=lambda batch: (batch, None))
    assert_measures(values, lambda x: net(x, Y), ROWS, labelled=False)


@pytest.mark.parametrize("unpack", [None, lambda batch: (batch["image"], batch["label"])])
def test_dict_batches(unpack):
    class Keyed(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch["image"], batch["label"]), batch_idx)

    data = DataLoader([{"id": 0, "label": y, "image": x} for x, y in zip(X, Y, strict=True)], 8)
    assert fit(model := Keyed(), ComplexityMonitor(unpack=unpack), data).last() == expected(model)


def test_an_error_in_unpack_is_raised():
    with pytest.raises(IndexError):
        fit(Model(), ComplexityMonitor(unpack=lambda batch: batch[2]), loader())


def test_integers_that_meet_no_embedding_get_all_but_the_jacobian():
    class OneHot(nn.Linear):
        def forward(self, x):
            return super().forward(nn.functional.one_hot(x, 3).float())

    with pytest.warns(UserWarning, match="leaves out the Jacobian term.*holds integers"):
        values = measured(OneHot(3, 3), lambda net, batch: net(batch[0]), Y, Y)
    assert "complexity/margin" in values
    assert "complexity/jacobian" not in values


def test_a_backbone_under_no_grad_gets_all_but_the_jacobian():
    net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))
    net[0].forward = torch.no_grad()(net[0].forward)
    with pytest.warns(UserWarning, match="leaves out the Jacobian term.*no_grad"):
        values = measured(net, lambda net, batch: net(batch[0]), ROWS, Y)
    assert values["complexity/lcnn"] == pytest.approx(net(ROWS).square().sum().item() / len(ROWS))
    assert "complexity/jacobian" not in values


def test_watching_a_compiled_model_compiles_nothing_more():
    class Network(nn.Sequential):  # torch 2.11 compiles no `forward` of torch's own
        def forward(self, x):
            return super().forward(x)

    def compilations(*callbacks):
        torch.compiler.reset()
        model, graphs = Model(), []
        model.net = Network(model.net)
        model.net.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward, fullgraph=True)
        trainer(*callbacks).fit(model, loader())
        assert not model.net._forward_pre_hooks
        return len(graphs)

    assert compilations(ComplexityMonitor()) == compilations() == 1


def test_a_failed_step_leaves_no_hook():
    with pytest.raises(ZeroDivisionError):
        measured(net := nn.Linear(8, 3), lambda net, batch: 1 / 0, ROWS)
    assert not net._forward_pre_hooks


class Bypassing(Stepping):
    def forward(self, x):
        return self.net(x * self.factor)


@pytest.mark.parametrize("factor", [1, 0.01])
def test_a_step_that_bypasses_forward_is_measured_only_if_both_scale_the_input_alike(factor):
    model = Bypassing(nn.Linear(8, 3), lambda net, batch: net(batch[0] * 0.01))
    model.factor, data = factor, DataLoader(TensorDataset(ROWS, Y), 8)
    with pytest.warns(UserWarning, match="rescales its input") if factor == 1 else nullcontext():
        values = fit(model, ComplexityMonitor(), data, max_epochs=1).last()
    assert not model.net._forward_pre_hooks
    if factor == 1:
        assert "complexity/lcnn" not in values
    else:
        assert_measures(values, model, ROWS, labelled=True)
