"""Run a function in two real processes, which a Trainer with `devices=2` joins over loopback."""

import os

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port


def on_two_ranks(function):
    """Returns each rank's result. The processes are forked, which saves their seconds of imports."""
    torch.multiprocessing.start_processes(_run, (function, find_free_network_port()), nprocs=2, start_method="fork")
    return [torch.load(f"rank{rank}.pt", weights_only=True) for rank in range(2)]


def gathered(state):
    return {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in state.items()}


def _run(rank, function, port):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.save(function(), f"rank{rank}.pt")
    torch.distributed.destroy_process_group()
