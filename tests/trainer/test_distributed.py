"""Every callback and mixin in two real processes."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from methods import METHODS, Penalized, each_constraint, each_method
from ranks import gathered, on_two_ranks
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from training import Plain, Steps, loader, trainer

from lipreg import ComplexityMonitor, LipschitzProjection, Penalty, SpectralNormalization, layer_norms

pytestmark = pytest.mark.filterwarnings("ignore:The first projection")


class Sharded(Steps):
    def configure_model(self):
        if self.device_mesh:
            for module in (self.net[3], self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


def fsdp2():
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=False)


def weights(state):
    return {key: value for key, value in state.items() if "running" not in key}


@each_method
def test_replicas_with_batch_norm_are_bit_identical_after_100_steps(method):
    def fit():
        model, callbacks = method.module(), method.callbacks()
        torch.manual_seed(int(os.environ["LOCAL_RANK"]))
        trainer(*callbacks, devices=2, strategy="ddp", max_epochs=4).fit(model, loader(400), loader(16))
        if method.is_constraint:
            method.assert_feasible(model.state_dict(), callbacks[0])
        return weights(model.state_dict())

    torch.testing.assert_close(*on_two_ranks(fit), rtol=0, atol=0)


@each_method
def test_fsdp2_matches_ddp(method):
    def fit(strategy):
        model = method.module(Sharded)
        options = {"devices": 2, "strategy": strategy(), "accumulate_grad_batches": 2}
        trainer(*method.callbacks(), **options).fit(model, loader(64), loader(16))
        return weights(gathered(model.state_dict()))

    replicated, sharded = (on_two_ranks(lambda s=strategy: fit(s))[0] for strategy in (DDPStrategy, fsdp2))
    torch.testing.assert_close(sharded, replicated, rtol=0, atol=2e-5)


@each_constraint
def test_fsdp2_checkpoints_are_feasible_and_resume_exactly(method):
    def fit(epochs, **resume):
        model, (callback,) = method.module(Sharded), method.callbacks()
        savers = [ModelCheckpoint(f"steps{epochs}", every_n_train_steps=3), ModelCheckpoint(".", f"after{epochs}")]
        trainer(callback, *savers, devices=2, strategy=fsdp2(), max_epochs=epochs).fit(model, loader(64), **resume)
        for path in Path(f"steps{epochs}").glob("*.ckpt") if model.global_rank == 0 else ():
            method.assert_feasible(torch.load(path, weights_only=True)["state_dict"], callback)
        return weights(gathered(model.state_dict()))

    runs = on_two_ranks(lambda: [fit(2), fit(1), fit(2, ckpt_path="after1.ckpt")])
    torch.testing.assert_close(runs[0][2], runs[0][0], rtol=0, atol=0)


@pytest.mark.parametrize("make", [lambda: LipschitzProjection(0.5, 2), SpectralNormalization])
def test_ranks_that_see_different_input_sizes_stay_identical(make):
    class AnySize(Plain):
        def training_step(self, batch, batch_idx):
            return self.net(batch[0][..., : 3 + 3 * self.global_rank]).sum()

    def fit():
        torch.manual_seed(0)
        model = AnySize(torch.nn.Conv2d(1, 2, 3, padding=1))
        trainer(make(), devices=2, strategy="ddp").fit(model, loader())
        return model.state_dict()

    torch.testing.assert_close(*on_two_ranks(fit), rtol=0, atol=0)


def test_ddp_spawn(monkeypatch):
    """One run carries every export, as each spawned process spends seconds on imports."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    callbacks = [LipschitzProjection(0.5, 1, layers="Conv2d"), SpectralNormalization(layers="Linear")]
    callbacks.append(Penalty(lcnn=1e-3, module="net.6"))
    model, spawning = Penalized(), trainer(*callbacks, ComplexityMonitor(), devices=2, strategy="ddp_spawn")
    with mock.patch.dict(os.environ):  # Lightning leaves its address behind
        spawning.fit(model, loader(), loader(16))
    assert layer_norms(model, 1)["net.3"] == pytest.approx(0.5)
    assert layer_norms(model, 2)["net.6"] == pytest.approx(1, rel=1e-3)
    assert {"complexity/l2", "penalty/l2", "penalty/darc1", "penalty/lcnn", "penalty/jacobian"} <= set(
        spawning.callback_metrics
    )


class UnrepeatableKernels(TorchDispatchMode):
    """Adds a rounding error of each rank's own to every product, as cuDNN's kernels may."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket.__name__ in ("convolution", "convolution_backward", "mm", "bmm", "mv", "dot"):
            for tensor in filter(torch.is_tensor, result if isinstance(result, tuple) else [result]):
                if tensor.is_floating_point():
                    tensor.mul_(1 + 3e-7 * torch.randn_like(tensor))
        return result


def test_replicas_stay_identical_whatever_the_kernels_do():
    def fit(method):
        model = method.module()
        torch.manual_seed(int(os.environ["LOCAL_RANK"]))
        with UnrepeatableKernels():
            trainer(*method.callbacks(), devices=2, strategy="ddp").fit(model, loader(64))
        return weights(model.state_dict())

    torch.testing.assert_close(*on_two_ranks(lambda: [fit(m) for m in METHODS if m.is_constraint]), rtol=0, atol=0)


def test_ranks_may_first_call_different_bounded_networks():
    class Experts(Plain):
        def training_step(self, batch, batch_idx):
            return -self.net[(self.global_rank + batch_idx) % 2](batch[0]).square().sum()

    def fit():
        torch.manual_seed(0)
        model = Experts(torch.nn.ModuleList([torch.nn.Linear(6, 6) for _ in range(2)]))
        projection = LipschitzProjection(0.5, 2, network="net.*")
        trainer(projection, devices=2, strategy="ddp_find_unused_parameters_true").fit(model, loader(32))
        return model.state_dict()

    first, second = on_two_ranks(fit)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.linalg.matrix_norm(first["net.1.weight"], 2).item() == pytest.approx(0.5, rel=1e-3)
