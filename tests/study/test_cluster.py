import os
import runpy
import secrets
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import pytest

from lipreg.models import MLP
from lipreg.study.cluster import connect

pytestmark = pytest.mark.usefixtures("no_page")
HEAD = str(Path(__file__).with_name("ray_head.py"))


@pytest.fixture
def address(monkeypatch, request):
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and look for no route outside
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "PYTHONPATH": str(request.config.rootpath),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    ray = pytest.importorskip("ray")
    if reason := runpy.run_path(HEAD)["refusal"]():
        pytest.skip(reason)
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was confined to loopback"
    command = [sys.executable, HEAD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address


def test_ray_gives_the_local_results_with_no_shared_file_and_a_killed_worker(tiny, address, tmp_path):
    here, killed = os.getpid(), tmp_path / "killed"

    class Fragile(MLP):
        """Takes the data's file away, and kills the first worker that gets to the middle of a run."""

        def on_train_epoch_start(self):
            (tmp_path / "data.npz").unlink(missing_ok=True)
            if os.getpid() != here and self.current_epoch == 2 and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    def run(folder, **options):
        x, y = tiny().source
        np.savez("data.npz", x=x, y=y)
        return tiny(source="data.npz", model=Fragile).run(folder, **options).runs.drop(columns="seconds")

    remote = run("remote", ray=address)
    assert killed.exists()
    assert set(remote["status"]) == {"finished"}
    pd.testing.assert_frame_equal(remote, run("local", workers=1), check_exact=True)


@pytest.mark.parametrize("address", ["", "local"])
def test_no_cluster_is_ever_started(tiny, address):
    with pytest.raises(ValueError, match="running cluster"):
        tiny().run(ray=address)
    assert not Path("runs").exists()


def test_a_missing_ray_is_explained(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"\[ray\]"):
        tiny().run(ray="auto")


def test_the_head_starts_no_version_of_ray_that_has_not_been_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that nothing could start, even without the check
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2.61.1")
    with pytest.raises(RuntimeError, match=r"Ray 2\.61\.1"):
        runpy.run_path(HEAD)["serve"](".")


@pytest.mark.parametrize(
    ("trainer_args", "run_bytes", "gpus"), [({}, 2**20, 0.25), ({}, 2**32, 1), ({"accelerator": "cpu"}, 2**20, 0)]
)
def test_a_task_asks_for_its_share_of_a_gpu_and_keeps_its_process(tiny, monkeypatch, trainer_args, run_bytes, gpus):
    monkeypatch.setitem(sys.modules, "ray", ray := MagicMock(cluster_resources=lambda: {"GPU": 2}))
    with connect("auto", tiny(trainer_args=trainer_args)._recipe(), run_bytes):
        ray.remote.assert_called_once_with(num_cpus=1, num_gpus=gpus, max_calls=0, max_retries=3)
