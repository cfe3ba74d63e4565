"""Each private name of torch and Lightning that lipreg relies on still means what lipreg takes it to mean."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSamplerWrapper
from lightning.pytorch.strategies.strategy import _ForwardRedirection
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import Plain, loader, trainer

from lipreg.internals import lightning, optimizers
from lipreg.internals import torch as private


def test_a_modules_own_tables():
    layer = nn.Conv2d(1, 1, 3, padding=(1, 2), padding_mode="reflect", bias=False)
    layer.register_buffer("mask", torch.ones(1))
    layer.register_forward_pre_hook(print)
    assert private.own_parameters(layer) == {"weight": layer.weight, "bias": None}
    assert private.own_buffers(layer) == {"mask": layer.mask}
    assert private.forward_pre_hooks(layer) == [print]
    assert private.explicit_padding(layer) == (2, 2, 1, 1)
    assert isinstance(nn.LazyConvTranspose3d(1, 1), private.AnyConvolution)
    assert isinstance(nn.SyncBatchNorm(1), private.AnyBatchNorm)


@pytest.mark.parametrize("module", [nn.LSTM(2, 3, 2, bias=False), nn.GRUCell(2, 3, bias=False)])
def test_recurrent_parameters(module):
    assert private.recurrent_parameter_names(module) == [name for name, _ in module.named_parameters()]


def test_lists_of_tensors_and_trees():
    tensors = private.foreach_add([torch.tensor([-5.0, 8.0]), torch.tensor([15.0])], [1, 1])
    private.foreach_abs_(tensors)
    private.foreach_sqrt_(tensors)
    private.foreach_mul_(tensors, private.foreach_max(tensors))
    private.foreach_div_(tensors, 2)
    private.foreach_copy_(tensors, private.foreach_div(tensors, [1, 2]))
    assert private.tree_leaves(private.tree_map_only(torch.Tensor, torch.Tensor.tolist, {0: tensors})) == [3, 4.5, 4]


def test_autograds_nodes_and_passes():
    x, passes = torch.ones(2, requires_grad=True), []
    assert private.saved_by(x.sin().grad_fn, "self") is x
    assert not private.saves_through_hooks(x.sin().grad_fn)
    assert private.saves_through_hooks(checkpoint(torch.sin, x, use_reentrant=False).grad_fn)
    assert not private.has_gradient_hooks(x)
    x.register_hook(torch.clone)
    assert private.has_gradient_hooks(x)
    (y := 2 * x).register_hook(lambda gradient: passes.append(private.accumulating_pass()))
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    assert passes[0] is None
    assert passes[2] > passes[1] >= 0
    assert private.schema_of(torch.ops.aten.relu.default).arguments[0].name == "self"


def test_exporting_is_told_from_compiling():
    class Asking(nn.Module):
        def forward(self, x):
            return x + private.is_exporting()

    assert torch.compile(Asking(), backend="eager", fullgraph=True)(torch.zeros(1)) == 0
    assert torch.export.export(Asking(), (torch.zeros(1),)).module()(torch.zeros(1)) == 1


def test_a_step_within_a_step_runs_the_actions_once():
    class Twice(torch.optim.SGD):
        def step(self):
            super().step()

    torch.optim.SGD([torch.zeros(1)])  # this makes the base class run hooks too
    events, optimizer = [], Twice([torch.zeros(1)])
    optimizers.around_updates(
        optimizer, *(lambda _, name=name: events.append(name) for name in ("before", "after", ""))
    )
    optimizer.step()
    assert events == ["before", "after"]


def test_what_lightning_tells_during_a_fit():
    seen = []

    class Asking(Plain):
        def training_step(self, batch, batch_idx):
            facts = lightning.steps_logged(self.trainer), lightning.logs_this_step(self.trainer)
            seen.append((*facts, lightning.running_hook(self), lightning.is_saving_checkpoint()))
            return self.loss(batch)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch or "prepared"

        def on_save_checkpoint(self, checkpoint):
            seen.append(lightning.is_saving_checkpoint())

    model, averaging = Asking(), EMAWeightAveraging()
    assert lightning.trainer_of(model) is None
    (fitted := trainer(averaging, max_steps=2, log_every_n_steps=2)).fit(model, loader())
    fitted.save_checkpoint("model.ckpt", weights_only=True)
    assert seen == [(0, False, "training_step", False), (1, True, "training_step", False), True]
    assert lightning.trainer_of(model) is fitted
    assert lightning.before_transfer(model, None) == "prepared"
    assert isinstance(lightning.averaged_model(averaging).module, Asking)


def test_lightnings_settings_and_wrappers():
    class Saving(L.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()

        def training_step(self):
            return lightning.is_redirected(self)

    model, sampler = Saving(3), range(4)
    assert lightning.logs_hyperparameters(model)
    assert lightning.initial_hyperparameters(model) == {"width": 3}
    assert not lightning.writes_hp_metric(TensorBoardLogger(".", default_hp_metric=False))
    assert lightning.original_sampler(UnrepeatedDistributedSamplerWrapper(sampler, num_replicas=2, rank=0)) is sampler

    class Wrapper(nn.Module):
        def forward(self):
            return lightning.is_redirected(model), model()

    assert _ForwardRedirection()(Wrapper(), model, "training_step") == (True, False)
