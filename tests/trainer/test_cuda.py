"""Every callback, mixin and measure on a GPU. Skipped without one."""

import copy
from functools import partial

import pytest
import torch
from methods import each_constraint, each_method
from reference import ORDERS
from setups import assert_works
from torch import nn
from training import Plain, Steps, dataset, loader, loss_of, small_cnn, trainer

import lipreg
from lipreg.constraints import normalize_spectrum, project_after_step

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:The first projection"),
]


@each_method
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_training(method, precision):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        assert_works(method, accelerator="cuda", devices=1, precision=precision)


@each_method
def test_a_cudnn_rnn(method):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(6, 3, batch_first=True)

        def forward(self, x):
            return self.lstm(x[:, 0])[0][:, -1]

    class RecurrentSteps(Steps):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(Recurrent())

    models = [method.module(RecurrentSteps) for _ in range(2)]
    for model, accelerator in zip(models, ["cpu", "cuda"], strict=True):
        callbacks = method.callbacks()
        for owner in (model, *callbacks):
            owner.jacobian_projections = 3  # exact, since the devices draw different directions
        trainer(*callbacks, accelerator=accelerator, devices=1, precision="64-true").fit(model, loader())
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-6)


@each_constraint
def test_a_step_does_not_wait_for_the_device(method):
    if method.arguments.get("strict"):
        pytest.skip("a proof after each step does wait")
    model, batch = small_cnn().cuda(), [tensor.cuda() for tensor in next(iter(loader()))]
    optimizer = torch.optim.SGD(model.parameters())
    (project_after_step if "bound" in method.arguments else normalize_spectrum)(model, optimizer, **method.arguments)
    try:
        for mode in ("default", "error"):  # the first step is audited, and the second is not
            torch.cuda.set_sync_debug_mode(mode)
            loss_of(model, batch).backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_monitor_measures_as_on_the_cpu():
    results = [
        trainer(lipreg.ComplexityMonitor(), accelerator=accelerator, devices=1, precision="64-true").validate(
            Plain(), loader(), verbose=False
        )
        for accelerator in ("cpu", "cuda")
    ]
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-4)


@pytest.mark.parametrize("p", ORDERS)
def test_norms_bounds_and_certificates_are_as_on_the_cpu(p):
    def measure(model, device):
        x = dataset(4).tensors[0].to(device)
        numbers = [*lipreg.layer_norms(model, p).values(), lipreg.lipschitz_bound(model, x, p).upper]
        return numbers + lipreg.certify(model, loader(), p).radii.tolist()

    model = small_cnn()
    assert measure(copy.deepcopy(model).cuda(), "cuda") == pytest.approx(measure(model, "cpu"), rel=1e-2, abs=1e-4)


@pytest.mark.parametrize("constrain", [partial(project_after_step, bound=1, p=2), normalize_spectrum])
def test_a_step_in_a_cuda_graph(constrain):
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 128), nn.ReLU(), nn.Linear(128, 3)).cuda()
    batch, optimizer = [tensor.cuda() for tensor in next(iter(loader()))], torch.optim.SGD(model.parameters(), 0.5)

    def step():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        handle = constrain(model, optimizer)
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    for _ in range(200):
        graph.replay()
    assert max(lipreg.layer_norms(model, 2).values()) == pytest.approx(1, rel=0.05)
    handle.remove()
