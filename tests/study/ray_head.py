"""A Ray cluster of one node for the tests. It prints its address, and ends when its standard input closes."""

import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

# Even with usage reporting off, Ray asks three clouds' metadata services where it runs, unless it finds the file that
# `serve` writes. No documentation promises that, so a version is added here, and to the `dev` extra, only after reading
# `get_cluster_config_to_report` and every other caller of `get_cloud_from_metadata_requests` in its source.
READ_VERSIONS = ("2.61.0",)


def refusal():
    """Why no head may be started with the installed Ray, if there is a reason."""
    found = version("ray")
    return None if found in READ_VERSIONS else f"Ray {found} may ask cloud metadata services: install the dev extra"


def serve(folder):
    if reason := refusal():
        raise RuntimeError(reason)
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
