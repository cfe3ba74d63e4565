import os

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("methods", "setups")
settings.register_profile("lipreg", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("lipreg")
torch.set_num_threads(1)  # tests run side by side, one to a core
os.environ["HF_HUB_OFFLINE"] = "1"  # or peft looks up the name of a local folder on the hub


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
