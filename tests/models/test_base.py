import copy
import pickle

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import mean_absolute_error, r2_score
from torch import nn

from lipreg.data import NoisyDataModule
from lipreg.functional import margin_loss
from lipreg.models import MLP, Classifier, Regressor


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(accelerator="cpu", **quiet, **options)


def make_data(continuous=False):
    x = np.random.default_rng(0).normal(size=(110, 4))
    return NoisyDataModule((x, x @ [1, 2, 3, 4] if continuous else x[:, :3].argmax(1)), batch_size=16)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("adam", torch.optim.Adam),
        ("adamw", torch.optim.AdamW),
        ("sgd", lambda *args, **kwargs: torch.optim.SGD(*args, momentum=0.9, nesterov=True, **kwargs)),
    ],
)
def test_training_equals_a_hand_written_loop(name, build):
    network = nn.Linear(4, 3)
    options = {"lr": 0.05, "weight_decay": 0.01, "milestones": [1], "gamma": 0.5, "l2_weight": 0.1, "lcnn_weight": 0.2}
    model, fitting = (
        Classifier(copy.deepcopy(network), temperature=0.5, optimizer=name, **options),
        trainer(max_epochs=2),
    )
    fitting.fit(model, make_data())

    optimizer, loader = build(network.parameters(), lr=0.05, weight_decay=0.01), make_data().train_dataloader()
    for lr in (0.05, 0.025):
        optimizer.param_groups[0]["lr"], losses = lr, []
        for x, y in loader:
            z = network(x)
            losses.append(F.cross_entropy(2 * z, y))
            optimizer.zero_grad()
            (losses[-1] + 0.1 * network.weight.square().sum() + 0.2 * z.square().sum(1).mean()).backward()
            optimizer.step()
    torch.testing.assert_close(model.network.state_dict(), network.state_dict())
    torch.testing.assert_close(fitting.callback_metrics["train/loss"], torch.stack(losses).mean())


def test_training_for_a_radius_on_a_cosine_schedule_equals_a_hand_written_loop():
    model = MLP((4,), 3, (6,), radius=0.7, temperature=0.2, optimizer="adamw", lr=0.05, schedule="cosine")
    network, loader = copy.deepcopy(model.network), make_data().train_dataloader()
    trainer(max_epochs=2).fit(model, make_data())

    optimizer = torch.optim.AdamW(network.parameters(), lr=0.05, weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(loader))
    for x, y in (*loader, *loader):
        optimizer.zero_grad()
        margin_loss(network(x), y, network[-1].weight, 0.7, 0.2).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(model.network.state_dict(), network.state_dict())


def test_a_radius_or_a_schedule_that_cannot_apply_is_refused():
    with pytest.raises(ValueError, match="must be a classifier"):
        trainer(max_epochs=1).fit(MLP((4,), None, radius=1.0), make_data(continuous=True))
    with pytest.raises(ValueError, match="ends in a Linear layer"):
        trainer(max_epochs=1).fit(Classifier(nn.PReLU(), radius=1.0), make_data())
    with pytest.raises(ValueError, match="Give the Trainer `max_steps`"):
        trainer(max_epochs=-1).fit(MLP((4,), 3, schedule="cosine"), make_data())


def test_scores_are_those_of_the_whole_split_in_any_order_of_calls():
    model, data, runner = Classifier(nn.Linear(4, 3)), make_data(), trainer(max_epochs=1)
    runner.validate(model, data, verbose=False)
    runner.fit(model, data)
    for stage, run in (("val", runner.validate), ("test", runner.test)):
        (scores,) = run(model, data, verbose=False)
        x, y = getattr(data, stage)[:]
        loss, accuracy = F.cross_entropy(model(x), y).item(), (model(x).argmax(1) == y).float().mean().item()
        assert scores == pytest.approx({f"{stage}/loss": loss, f"{stage}/accuracy": accuracy}, rel=1e-5)


@pytest.mark.parametrize("build", [lambda: Regressor(nn.Linear(4, 1), lr=0.1), lambda: MLP((4,), None, (), lr=0.1)])
def test_regression_learns_and_scores_as_scikit_learn_does(build):
    model, data, runner = build(), make_data(continuous=True), trainer(max_epochs=8)
    runner.fit(model, data)
    (scores,) = runner.test(model, data, verbose=False)
    x, y = data.test[:]
    z = model(x).detach()[:, 0]
    expected = {
        "test/loss": F.mse_loss(z, y).item(),
        "test/r2": r2_score(y.numpy(), z.numpy()),
        "test/mae": mean_absolute_error(y.numpy(), z.numpy()),
    }
    assert scores == pytest.approx(expected, rel=1e-4)
    assert scores["test/r2"] > 0.9


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("classes", [3, None])
def test_each_precision_trains_with_clipping(precision, classes):
    runner = trainer(max_epochs=3, precision=precision, gradient_clip_val=1.0)
    model, data = MLP((4,), classes, (16,), lr=0.05), make_data(continuous=classes is None)
    runner.fit(model, data)
    assert runner.callback_metrics["val/accuracy" if classes else "val/r2"] > 0.7


def test_a_trained_model_survives_a_checkpoint_a_copy_and_a_pickle():
    model = MLP(torch.Size([4]), np.int64(3), np.array([8]), batch_norm=True, lr=np.float64(0.01), jacobian_weight=0.1)
    runner = trainer(max_epochs=1)
    runner.fit(model, make_data())
    runner.save_checkpoint("model.ckpt", weights_only=False)
    x = torch.randn(5, 4)
    loaded = MLP.load_from_checkpoint("model.ckpt", weights_only=True)
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other.eval()(x), model.eval()(x))
        assert (other.lr, other.jacobian_weight) == (0.01, 0.1)


def test_a_wrapped_network_is_passed_again_on_loading():
    model, runner = Classifier(nn.Linear(4, 3), temperature=0.5), trainer(max_epochs=1)
    runner.fit(model, make_data())
    runner.save_checkpoint("model.ckpt", weights_only=False)
    loaded = Classifier.load_from_checkpoint("model.ckpt", weights_only=True, network=nn.Linear(4, 3))
    assert torch.equal(loaded.network.weight, model.network.weight)
    assert loaded.objective.temperature == 0.5


def test_the_wrong_kind_of_target_is_refused():
    with pytest.raises(TypeError, match="The target is continuous"):
        trainer(max_epochs=1).fit(MLP((4,), 3), make_data(continuous=True))
    with pytest.raises(ValueError, match=r"The output has shape \(16, 2\)"):
        trainer(max_epochs=1).fit(Regressor(nn.Linear(4, 2)), make_data(continuous=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "lion"}, "optimizer must be 'adam', .* got 'lion'"),
        ({"learning_rate": 0.1}, "Unknown argument 'learning_rate'.* lr,"),
        ({"lr": -1.0}, "lr must be"),
        ({"l2_weight": float("nan")}, "l2_weight must be"),
        ({"temperature": 0}, "temperature must be a positive"),
        ({"dropout": 1.0}, "dropout, the share .* below 1"),
        ({"activation": "swish"}, "activation must be 'relu', .* got 'swish'"),
        ({"hidden": (0,)}, "width must be a whole number, 1 or more"),
        ({"num_classes": 1}, "num_classes, unless None .* 2 or more"),
        ({"radius": -1}, "radius must be"),
        ({"jacobian_projections": 0}, "jacobian_projections must be"),
        ({"schedule": "linear"}, "schedule must be 'steps' or 'cosine'"),
        ({"schedule": "cosine", "milestones": [3]}, "milestones belong to"),
    ],
)
def test_bad_arguments_name_their_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MLP((4,), **{"num_classes": 3, **options})
