"""A Ray cluster of one node for the tests. It prints its address, and ends when its standard input closes."""

import os
import sys
import tempfile
from pathlib import Path


def serve(folder):
    # Even with usage reporting off, Ray asks three clouds' metadata services where it runs, unless this file exists.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {
        "HOME": folder,
        "USERPROFILE": folder,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and look for no route outside
    }
    import ray

    context = ray.init(
        "local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 * 2**20, _temp_dir=folder
    )
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        serve(folder)
