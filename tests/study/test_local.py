"""There is no GPU and no Windows here: both are emulated."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lipreg.layers import register_layer
from lipreg.study import local
from lipreg.study.plan import trials

GIB = 2**30


@pytest.fixture
def workers(monkeypatch, tiny):
    """The number of workers that a study gets on a machine."""

    def count(*, cores, gpus=0, memory=1024 * GIB, platform="linux", asked=None, **settings):
        study = tiny(**settings)
        recipe = study._recipe()
        run_bytes = recipe.rehearse(trial.run for trial in trials(study.methods, [0.0], 1))
        with monkeypatch.context() as patch:
            patch.setattr("joblib.cpu_count", lambda: cores)
            patch.setattr("torch.cuda.device_count", lambda: gpus)
            patch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=memory))
            patch.setattr("lipreg.data.memory._CONTAINER_LIMIT", SimpleNamespace(exists=lambda: False))
            patch.setattr(sys, "platform", platform)
            if platform == "win32":
                patch.delattr(os, "sysconf", raising=False)
            return local.count_workers(recipe, run_bytes, asked)

    return count


def test_small_runs_share_a_gpu_and_large_ones_do_not(workers):
    assert workers(cores=16, gpus=2) == 8
    assert workers(cores=5, gpus=2) == 4
    assert workers(cores=16, gpus=2, model_args={"hidden": (8192, 8192)}) == 2
    assert workers(cores=16, gpus=2, model_args={"hidden": (4096,)}, data_args={"batch_size": 8192}) == 2


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_memory_caps_the_workers(workers, platform):
    assert workers(cores=32, memory=8 * GIB, platform=platform) == 7
    assert workers(cores=32, memory=8 * GIB, platform=platform, model_args={"hidden": (8192, 8192)}) == 3


def test_windows_gets_no_more_workers_than_it_can_wait_for(workers):
    assert workers(cores=128) == 128
    assert workers(cores=128, platform="win32") == workers(cores=2, platform="win32", asked=100) == 61


@pytest.mark.filterwarnings("ignore:GPU available")
def test_a_study_is_sent_to_the_cpu_of_a_machine_with_a_gpu(tiny, workers, monkeypatch):
    on_cpu = {"trainer_args": {"accelerator": "cpu"}}
    assert workers(cores=16, gpus=1, **on_cpu) == 16
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert tiny(**on_cpu)._recipe().trainer(worker=3).strategy.root_device.type == "cpu"


@pytest.mark.usefixtures("no_page")
def test_workers_start_afresh_where_autograd_does_not_survive_a_fork(tiny, monkeypatch):
    """So it is once autograd has started its threads. A fork would inherit this stand-in, as it would that state."""

    def refuse(*_, **__):
        raise RuntimeError("Unable to handle autograd's threading in combination with fork-based multiprocessing")

    @register_layer
    class Dense(nn.Module):
        """No new process can import this class, or know that it is registered."""

        def __init__(self, shape, classes):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(classes, *shape))

        def forward(self, x):
            return x @ self.weight.T

    monkeypatch.setattr("torch.autograd.backward", refuse)
    results = tiny(methods=[], seeds=1, model=Dense, model_args={}, keep_model=False).run(workers=2)
    assert results.runs["status"].tolist() == ["finished", "finished"]
    assert list(results.trials[0][1]["last"]["norms"]["l2"]) == ["network"]
