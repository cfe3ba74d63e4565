"""`network=`: one constant for a whole model, or for each of its residual branches."""

import copy
import math
import os

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import on_two_ranks
from reference import ORDERS, true_norm
from torch import nn
from torch.utils.data import DataLoader
from training import Plain, assert_identical, loader, small_cnn, trainer

from lipreg import LipschitzProjection, lipschitz_bound
from lipreg.constraints import project_after_step
from lipreg.models import Classifier

SILU_SLOPE = 1.09984


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.branch(x)


def dense_block():
    return Residual(nn.Linear(6, 80), nn.SiLU(), nn.Linear(80, 80), nn.SiLU(), nn.Linear(80, 6))


def convolutional_block():
    return Residual(nn.Conv2d(2, 4, 3, padding=1), nn.SiLU(), nn.Conv2d(4, 2, 3, padding=1))


def policy():
    return nn.Sequential(nn.Linear(6, 16), nn.SiLU(), nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 2))


def plain(module):
    """A copy without the constraint's hooks."""
    twin = copy.deepcopy(module)
    for each in twin.modules():
        each._forward_pre_hooks.clear()
    return twin


def product_of_norms(chain, shape, p=2):
    """The chain's constant by the layers' explicit matrices and SiLU's largest slope."""
    x, product = torch.zeros(1, *shape), 1.0
    for layer in plain(chain).eval():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.BatchNorm2d):
            product *= true_norm(layer, p, x.shape[1:])
        product *= SILU_SLOPE if isinstance(layer, nn.SiLU) else 1
        x = layer(x)
    return product


def steepen(model, x):
    """A loss that presses every layer against its bound."""
    return -model(x).var(0).sum().log()


def steps(model, optimizer, x, count):
    for _ in range(count):
        optimizer.zero_grad()
        steepen(model, x).backward()
        optimizer.step()
        yield


def run(model, x, count=10, **arguments):
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    with project_after_step(model, optimizer, **{"p": 2, "network": True} | arguments) as constraint:
        list(steps(model, optimizer, x, count))
        return constraint.bounds, constraint.summary()


class Steepening(L.LightningModule):
    def __init__(self, net, example=None):
        super().__init__()
        self.net, self.example_input_array = net, example

    def forward(self, x):
        return self.net(x)

    def training_step(self, x):
        return steepen(self, x)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


@pytest.mark.parametrize(("method", "rate"), [("rescale", 0.01), ("rescale", 3.0), ("clip", 3.0)])
@pytest.mark.parametrize(("block", "shape"), [(dense_block, (6,)), (convolutional_block, (2, 5, 5))])
def test_a_residual_network_can_be_inverted_after_every_step(block, shape, method, rate):
    flow, x = nn.Sequential(block(), block()), torch.randn(8, *shape)
    optimizer = torch.optim.Adam(flow.parameters(), rate)
    with project_after_step(flow, optimizer, 0.9, 2, method=method, network="*.branch", strict=True):
        for _ in steps(flow, optimizer, x, 8):
            constants = [product_of_norms(each.branch, shape) for each in flow]
            assert max(constants) <= 0.9 * 1.001
            twin = plain(flow).double().requires_grad_(False)
            guess = twin(x.double())
            for each in reversed(twin):
                y = guess
                for _ in range(120):
                    guess = y - each.branch(guess)
            torch.testing.assert_close(guess, x.double(), rtol=0, atol=1e-3)
    assert rate < 1 or max(constants) > 0.85


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize("in_trainer", [False, True])
def test_a_policy_ends_at_the_constant_asked_for(in_trainer, has_example):
    class Imitating(Steepening):
        def training_step(self, x):
            return nn.functional.mse_loss(self(x), 10 * x[:, :2].sin())

    x, arguments = torch.randn(128, 6), {"bound": 5.0, "p": 2, "method": "clip", "network": True}
    module = Imitating(policy(), x[:1] if has_example else None)
    if in_trainer:
        trainer(LipschitzProjection(**arguments), max_epochs=40).fit(module, DataLoader(x, len(x)))
    else:
        optimizer = module.configure_optimizers()
        with project_after_step(module.net, optimizer, example_input=module.example_input_array, **arguments):
            for _ in range(40):
                optimizer.zero_grad()
                module.training_step(x).backward()
                optimizer.step()
    assert product_of_norms(module.net, (6,)) == pytest.approx(5, rel=0.01)
    assert lipschitz_bound(module.net, x[:2], 2).upper == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize("p", ORDERS)
def test_the_constant_is_a_ceiling_for_the_tighter_bound_of_the_trained_layers(p):
    run(net := policy(), x := torch.randn(16, 6), 20, bound=5.0, p=p)
    assert product_of_norms(net, (6,), p) == pytest.approx(5, rel=0.01)
    assert lipschitz_bound(net, x[:2], p).upper <= 5.001


@settings(max_examples=4)
@given(st.floats(1.5, 50), st.sampled_from(ORDERS), st.integers(1, 3))
def test_the_layers_bound_solves_the_graphs_equation(constant, p, depth):
    model = nn.Sequential(*(Residual(nn.Linear(3, 4), nn.Sigmoid(), nn.Linear(4, 3)) for _ in range(depth)))
    bounds, _ = run(model, torch.randn(4, 3), 1, bound=constant, p=p)
    by_hand = math.sqrt(4 * (constant ** (1 / depth) - 1))  # (1 + b^2 / 4)^depth = constant
    assert list(bounds.values()) == pytest.approx([by_hand] * 2 * depth, rel=1e-4)


@pytest.mark.parametrize("glob", ["*.branch", "[01].branch"])
def test_a_glob_leaves_the_other_layers_free(glob):
    model = nn.Sequential(dense_block(), dense_block(), nn.Linear(6, 2))
    bounds, summary = run(model, torch.randn(4, 6), 1, bound=0.5, network=glob)
    assert set(bounds) == {f"{block}.branch.{layer}" for block in "01" for layer in "024"}
    assert "Left free: 2" in summary


def test_a_glob_may_name_a_class():
    model = nn.Sequential(Residual(nn.Linear(6, 6)), nn.Linear(6, 2))
    bounds, _ = run(model, torch.randn(4, 6), 1, bound=1.5, network="Residual")
    assert bounds == pytest.approx({"0.branch.0": 0.5}, rel=1e-4)


@pytest.mark.parametrize(("build", "shape"), [(policy, (6,)), (lambda: convolutional_block().branch, (2, 5, 5))])
def test_the_input_need_not_be_a_batch(build, shape):
    run(net := build(), torch.randn(shape), 2, bound=0.1)
    assert 0.08 < product_of_norms(net, shape) <= 0.101


def test_a_further_input_may_shift_but_not_scale():
    class Conditional(nn.Module):
        def __init__(self, combine):
            super().__init__()
            self.net, self.combine = policy(), combine

        def forward(self, x, y):
            return self.combine(self.net(x), y)

    def bounds(model):
        example = torch.randn(4, 6), torch.randn(4, 2)
        return project_after_step(
            model, torch.optim.SGD(model.parameters()), 2, 2, network=True, example_input=example
        ).bounds

    assert bounds(Conditional(torch.add))["net.0"] == pytest.approx((2 / SILU_SLOPE**2) ** (1 / 3), rel=1e-4)
    with pytest.raises(ValueError, match="a further input sets its slopes"):
        bounds(Conditional(torch.mul))


def test_a_frozen_layer_counts_as_it_is():
    net = policy()
    frozen = net[0].requires_grad_(False).weight.mul_(4).clone()
    run(net, torch.randn(16, 6), bound=2.0)
    assert net[0].weight.equal(frozen)
    assert product_of_norms(net, (6,)) == pytest.approx(2, rel=0.01)


def test_a_layer_that_thaws_joins_the_others():
    net, x = policy(), torch.randn(16, 6)
    net[0].requires_grad_(False).weight.mul_(0.1)
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    with project_after_step(net, optimizer, 2.0, "inf", network=True):
        list(steps(net, optimizer, x, 2))
        net[0].requires_grad_()
        for _ in steps(net, optimizer, x, 5):
            assert product_of_norms(net, (6,), math.inf) <= 2.001


def test_a_learned_slope_counts():
    net = nn.Sequential(nn.Linear(6, 8), nn.PReLU(), nn.Linear(8, 2))
    run(net, torch.randn(16, 6), 30, bound=2.0)
    assert (slope := net[1].weight.abs().item()) > 1.2
    assert slope * product_of_norms(net, (6,)) == pytest.approx(2, rel=0.01)


def test_a_checkpoint_within_an_epoch_does_not_change_how_a_learned_slope_is_followed():
    def fit(*callbacks):
        torch.manual_seed(0)
        module = Steepening(nn.Sequential(nn.Linear(6, 8), nn.PReLU(init=1.2), nn.Linear(8, 2)))
        runner = trainer(LipschitzProjection(2.0, "inf", network=True), *callbacks, max_epochs=1)
        runner.fit(module, DataLoader(torch.randn(32, 6), 8))
        return module

    assert_identical(fit(ModelCheckpoint(every_n_train_steps=1)), fit())


def pooling():
    """The mean over an image with sides of n has the l2 norm 1 / n."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2))


def test_the_constant_holds_on_every_input_size():
    optimizer = torch.optim.Adam((net := pooling()).parameters(), 1.0)
    with project_after_step(net, optimizer, 1, 2, network=True):
        for side in (8, 2, 4):
            list(steps(net, optimizer, torch.randn(8, 1, side, side), 3))
    assert product_of_norms(net, (1, 2, 2)) / 2 == pytest.approx(1, rel=0.01)


def test_ranks_that_see_different_sizes_take_the_same_bound():
    def fit():
        torch.distributed.init_process_group("gloo", rank=(rank := int(os.environ["LOCAL_RANK"])), world_size=2)
        return run(pooling(), torch.randn(8, 1, 2 + rank, 2 + rank), 1, bound=1)[0]

    assert on_two_ranks(fit) == [pytest.approx({"0": 2**0.5, "3": 2**0.5}, rel=1e-4)] * 2


def test_after_an_example_a_new_shape_may_be_met_within_vmap():
    net = policy()
    with project_after_step(
        net, torch.optim.SGD(net.parameters()), 0.1, 2, network=True, example_input=torch.ones(1, 6)
    ):
        jacobians = torch.vmap(torch.func.jacrev(net))(torch.randn(4, 6))
    assert torch.linalg.matrix_norm(jacobians, 2).max() < product_of_norms(net, (6,)) <= 0.101


def test_batch_norm_is_bounded_in_eval_mode():
    cnn = small_cnn()
    _, summary = run(cnn, torch.randn(16, 1, 6, 6), bound=3.0)
    assert product_of_norms(cnn, (1, 6, 6)) <= 3.03
    assert "eval mode" in summary
    assert cnn[1].num_batches_tracked == 10


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (dense_block, {"bound": 0.9}, r"cannot be made 0.9-Lipschitz.*still 1\b"),
        (lambda: nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)), {}, "no Lipschitz bound.*layer_norm"),
        (policy, {"layers": "0"}, "train freely: 2.weight, 4.weight"),
        (policy, {"network": "critic"}, "does not tell which module"),
        (policy, {"relative": True}, "cannot be relative"),
        (policy, {"bound": {"Linear": 1}}, "one number"),
        (policy, {"network": 2}, "network"),
    ],
)
def test_refusals(build, arguments, message):
    with pytest.raises(ValueError, match=message):
        run(build(), torch.randn(4, 6), 1, **{"bound": 2.0} | arguments)


def test_a_network_that_is_never_called_as_a_whole_is_refused():
    net = policy()
    optimizer = torch.optim.SGD(net.parameters())
    constraint = project_after_step(net, optimizer, 2.0, 2, network=True)
    with pytest.raises(ValueError, match="needs to see the network called"), constraint:
        list(steps(net.forward, optimizer, torch.randn(4, 6), 1))


def test_a_lightning_module_without_forward_stands_for_its_only_network():
    class Direct(L.LightningModule):
        configure_optimizers = Steepening.configure_optimizers

        def training_step(self, x):
            return steepen(self.net, x)

    (module := Direct()).net = policy()
    trainer(LipschitzProjection(0.5, 2, network=True)).fit(module, DataLoader(torch.randn(16, 6), 8))
    assert product_of_norms(module.net, (6,)) <= 0.505


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed"}])
def test_the_sanity_check_may_be_the_first_call(options):
    trainer(LipschitzProjection(0.5, 2, network=True), max_epochs=1, **options).fit(
        module := Plain(), loader(16), loader(8)
    )
    assert product_of_norms(module.net, (1, 6, 6)) <= 0.505


def test_resuming_equals_not_having_stopped():
    def fit(epochs, **options):
        runner = trainer(LipschitzProjection(2.0, 2, network=True), max_epochs=epochs)
        runner.fit(Plain(), loader(24), **options)
        return runner

    fit(1).save_checkpoint("first.ckpt")
    assert_identical(fit(2, ckpt_path="first.ckpt").lightning_module, fit(2).lightning_module)


@pytest.mark.parametrize("network", [True, "*.branch"])
def test_a_compiled_model_trains_alike(network):
    eager, x = nn.Sequential(Residual(nn.Linear(6, 6), nn.SiLU())), torch.randn(8, 6)
    compiled = copy.deepcopy(eager)
    torch.compiler.reset()
    for model in (eager, torch.compile(compiled, backend="eager")):
        run(model, x, 3, bound=1.2, network=network)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())


def test_replicas_stay_identical():
    def fit():
        projection = LipschitzProjection(2.0, 2, network=True, strict=True)
        trainer(projection, devices=2, strategy="ddp", max_epochs=1).fit(module := Plain(), loader())
        return module.net.state_dict()

    first, second = on_two_ranks(fit)
    (cnn := small_cnn()).load_state_dict(first)
    assert all(first[name].equal(second[name]) for name, _ in cnn.named_parameters())
    assert product_of_norms(cnn, (1, 6, 6)) <= 2.002


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.control, self.state = nn.Linear(1, 3), nn.Linear(3, 3)

    def forward(self, h, x):
        return torch.tanh(self.control(x) + 4 * self.state(h))


@pytest.mark.parametrize("input_name", [None, "h"])
def test_of_several_inputs_the_summary_names_the_one_that_is_bounded(input_name):
    cell, inputs = Cell(), {"h": torch.zeros(4, 3), "x": torch.zeros(4, 1)}
    with project_after_step(
        cell, torch.optim.SGD(cell.parameters()), 0.5, 2, network=True, input_name=input_name
    ) as handle:
        assert "first call" in handle.summary()
        cell(**inputs)
        assert f"changes of {input_name or 'x'!r} alone" in handle.summary()
    slope = 4 * cell.state.weight if input_name else cell.control.weight
    assert torch.linalg.matrix_norm(slope, 2).item() == pytest.approx(0.5, rel=0.01)
    with pytest.raises(ValueError, match="needs `network`"):
        LipschitzProjection(1, 2, input_name="h")


def test_a_trainer_prints_the_layers_bounds_once_they_are_known(monkeypatch):
    monkeypatch.setattr("lipreg.callbacks.constraint.rank_zero_info", (printed := []).append)
    batches = DataLoader([(torch.ones(2), 0)] * 3)
    L.Trainer(
        max_epochs=1, limit_val_batches=0, barebones=True, callbacks=[LipschitzProjection(3, 2, network=True)]
    ).fit(Classifier(nn.Linear(2, 2)), batches)
    before, after = printed
    assert "first call" in before
    assert "at most 3 on 1 layer" in after


def test_a_layer_that_only_a_fixed_input_passes_through_can_be_left_free():
    cell, options = Cell(), {"network": True, "input_name": "h", "layers": "state"}
    with project_after_step(cell, torch.optim.SGD(cell.parameters()), 0.5, 2, **options) as handle:
        cell(torch.zeros(4, 3), torch.zeros(4, 1))
    assert handle.bounds == {"state": pytest.approx(0.125, rel=0.01)}
