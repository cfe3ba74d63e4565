import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lipreg.models import MLP, VGG19, GroupSort, PlainCNN, ShallowConvNet, SVHNNet, WideResNet

IMAGE = (3, 32, 32)


def layers(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


@pytest.mark.parametrize(
    ("kind", "shape", "widths"),
    [
        (MLP, (1, 28, 28), [256, 256]),
        (PlainCNN, IMAGE, [64, 128, 128]),
        (PlainCNN, (1, 9, 14), [64, 128, 128]),
        (VGG19, IMAGE, [64] * 2 + [128] * 2 + [256] * 4 + [512] * 10),
        (SVHNNet, IMAGE, [64, 64, 128, 128, 192, 192, 256, 256, 512, 512]),
        (ShallowConvNet, (14,), [30, 20, 6]),
        (ShallowConvNet, (1,), [30, 20, 2]),
        (ShallowConvNet, (1, 28, 28), [30, 20, 391]),
        (ShallowConvNet, (3, 5, 10), [30, 20, 74]),
    ],
)
@pytest.mark.parametrize("regularized", [False, True])
def test_layers_are_those_of_the_papers(kind, shape, widths, regularized):
    with torch.device("meta"):
        model = kind(shape, 10, dropout=0.5 * regularized, batch_norm=regularized)
    assert model(model.example_input_array).shape == (2, 10)
    assert [len(layer.weight) for layer in layers(model, nn.Linear | nn.Conv1d | nn.Conv2d)] == [*widths, 10]
    assert [norm.num_features for norm in layers(model, nn.BatchNorm1d | nn.BatchNorm2d)] == widths * regularized
    assert len(layers(model, nn.Dropout)) == len(widths) * regularized


@pytest.mark.parametrize(("depth", "width", "millions"), [(16, 4, 2.7), (16, 8, 11.0), (28, 10, 36.5)])
def test_wide_resnets_have_their_published_size(depth, width, millions):
    with torch.device("meta"):
        model = WideResNet(IMAGE, 10, depth, width, dropout=0.3)
    assert model(model.example_input_array).shape == (2, 10)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions


def test_dropout_has_gouks_rates():
    assert [layer.p for layer in layers(PlainCNN(IMAGE, 10, dropout=0.5), nn.Dropout)] == [0.2, 0.5, 0.5]


def test_groupsort_replaces_relu():
    assert len(layers(MLP((4,), 2, activation="groupsort"), GroupSort)) == 2


def test_the_signal_reaches_the_end_of_vgg19():
    convolutions = VGG19(IMAGE, 10).network[:-5]
    assert convolutions(torch.randn(2, *IMAGE)).std(0).mean() > 0.01


@pytest.mark.parametrize(
    ("kind", "optimizer", "rates"),
    [
        (PlainCNN, torch.optim.Adam, {99: 1e-4, 100: 1e-5, 120: 1e-6}),
        (SVHNNet, torch.optim.Adam, {14: 1e-4, 15: 1e-5}),
        (WideResNet, torch.optim.SGD, {59: 0.1, 60: 0.02, 120: 0.004, 160: 0.0008}),
    ],
)
def test_default_schedules_are_those_of_the_papers(kind, optimizer, rates):
    (actual,), (schedule,) = kind(IMAGE, 10).configure_optimizers()
    assert type(actual) is optimizer
    for epoch in range(max(rates) + 1):
        if epoch in rates:
            assert schedule.get_last_lr() == pytest.approx([rates[epoch]])
        actual.step()
        schedule.step()


@pytest.mark.parametrize(
    ("kind", "options"),
    [(PlainCNN, {"dropout": 0.5}), (ShallowConvNet, {}), (WideResNet, {"depth": 10, "width": 1, "batch_norm": False})],
)
def test_a_checkpoint_is_enough_to_load_a_model(kind, options):
    model, x = kind((3, 8, 8), 4, **options), torch.randn(4, 3, 8, 8)
    trainer = L.Trainer(accelerator="cpu", max_steps=1, barebones=True)
    trainer.fit(model, DataLoader(TensorDataset(x, torch.arange(4)), batch_size=4))
    trainer.save_checkpoint("model.ckpt", weights_only=False)
    assert torch.equal(kind.load_from_checkpoint("model.ckpt", weights_only=True).eval()(x), model.eval()(x))


def test_impossible_shapes_are_refused():
    with pytest.raises(ValueError, match=r"at least 32x32, got \(1, 28, 28\)"):
        VGG19((1, 28, 28), 10)
    with pytest.raises(ValueError, match="takes images"):
        WideResNet((64,), 10)
    with pytest.raises(ValueError, match="depth must be one of"):
        WideResNet(IMAGE, 10, depth=18)
