import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lipreg.models import MLP

pytestmark = pytest.mark.usefixtures("no_page")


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
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was confined to loopback"
    command = [sys.executable, Path(__file__).with_name("ray_head.py")]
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
