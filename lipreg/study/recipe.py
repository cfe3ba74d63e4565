"""What all runs of a study share, and how a run's model and Trainer are made from it."""

import json
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lipreg.checks import abridged
from lipreg.data import NoisyDataModule
from lipreg.layers import Layer, all_layers, find_layers, register_layer
from lipreg.models.base import Architecture
from lipreg.prediction.stored import ARCHITECTURES, Builder
from lipreg.study.methods import build_constraint
from lipreg.study.network import OwnNetwork, is_architecture, own_network_args
from lipreg.study.plan import Run
from lipreg.study.scores import Scoring

TRAINING_BYTES_PER_VALUE = 16  # in float32: the value, its gradient, and Adam's two moments or a penalty's two passes
SMALL_RUN_BYTES, SMALL_RUNS_PER_GPU = 2**28, 4  # with a CUDA context each, they take about 3 GB


@dataclass(frozen=True)
class Recipe:
    """The data, the model, the Trainer's settings and the scores. Each worker gets it once."""

    data: NoisyDataModule
    model: Builder
    model_args: Mapping[str, Any]
    trainer_args: Mapping[str, Any]
    epochs: int
    threads: int
    scoring: Scoring
    registered: Sequence[tuple[type, str, int]]

    @property
    def has_own_network(self) -> bool:
        return not is_architecture(self.model)

    @property
    def may_use_gpu(self) -> bool:
        return self.trainer_args.get("accelerator", "auto") in ("auto", "gpu", "cuda")

    @property
    def gpus(self) -> int:
        """How many of this machine's GPUs the runs are spread over."""
        return torch.cuda.device_count() if self.may_use_gpu else 0

    def clean_data(self, seed: int = 0) -> NoisyDataModule:
        """This seed's splits, without training noise."""
        return self.data.variant(noise=0.0, seed=seed)

    def build(self, run: Run, data: NoisyDataModule) -> Architecture:
        for cls, weight, output_axis in self.registered:  # a worker that was not forked has not run the user's script
            register_layer(cls, weight=weight, output_axis=output_axis)
        model: Any = self.model
        arguments = {**self.model_args, **run.model_args}
        if self.has_own_network:
            model, arguments = OwnNetwork, own_network_args(model, arguments)
        return model(data.input_shape, data.num_classes, **arguments)

    def trainer(self, callbacks: Sequence[Callback] = (), worker: int = 0, logger: Any = False) -> Trainer:
        defaults: dict[str, Any] = {
            "accelerator": "cuda" if self.gpus else "cpu",
            "devices": [worker % self.gpus] if self.gpus else 1,
            "plugins": [LightningEnvironment()],  # a run is one process, also inside a SLURM or MPI job
            "num_sanity_val_steps": 0,
            "enable_checkpointing": False,
            "enable_model_summary": False,
            "enable_progress_bar": False,
        }
        arguments = {**defaults, **self.trainer_args}
        arguments["enable_checkpointing"] |= any(isinstance(callback, Checkpoint) for callback in callbacks)
        return Trainer(max_epochs=self.epochs, callbacks=list(callbacks), logger=logger, **arguments)

    def rehearse(self, runs: Iterable[Run]) -> int:
        """Refuse a wrong argument or selector before any training, and estimate the largest run's bytes.

        It also names the layers that cannot be constrained, since the runs' own warnings are hidden.
        """
        data = self.clean_data()
        by_model: dict[str, list[Run]] = {}
        for run in runs:
            by_model.setdefault(json.dumps(run.model_args), []).append(run)
        sizes = []
        obstacles: dict[str, str | None] = {}
        with self.isolated():
            try:
                self.trainer()
            except MisconfigurationException as error:
                raise ValueError(error) from error
            # The shipped models need no weights for this. A user's code may read them as it builds or runs.
            with torch.device("meta" if self.model in ARCHITECTURES.values() else "cpu"):
                for alike in by_model.values():
                    model = self.build(alike[0], data)
                    sizes.append(_values_in_training(model, torch.zeros(2, *data.input_shape), data.batch_size))
                    for run in alike:
                        obstacles |= {layer.name: layer.obstacle() for layer in chosen_layers(run, model)}
        if free := [f"{name} ({reason})" for name, reason in obstacles.items() if reason]:
            rank_zero_warn(f"These layers cannot be constrained, and are free in every run: {abridged(free, 4)}.")
        return TRAINING_BYTES_PER_VALUE * max(sizes)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Hide the messages that each run would repeat, and give the caller its threads and random state back."""
        threads_before, disabled_before = torch.get_num_threads(), logging.root.manager.disable
        # Lightning turns the NVML check on. With it, a CUDA build of torch without a driver seeks one at every step.
        environment = {} if torch.cuda.device_count() else {"PYTORCH_NVML_BASED_CUDA_CHECK": "0"}
        torch.set_num_threads(self.threads)
        logging.disable(logging.WARNING)
        try:
            with (
                isolate_rng(include_cuda=False),
                warnings.catch_warnings(action="ignore"),
                patch.dict(os.environ, environment),
            ):
                yield
        finally:
            logging.disable(disabled_before)
            torch.set_num_threads(threads_before)


def chosen_layers(run: Run, model: nn.Module) -> dict[Layer, float]:
    """Each layer that the run constrains, with its bound or fraction."""
    chosen = build_constraint(run.constraint).settings.choose(all_layers(model)) if run.constraint else {}
    measured = {layer.name for layer in find_layers(model)}
    if run.reference and (others := [layer.name for layer in chosen if layer.name not in measured]):
        raise ValueError(f"a study does not measure the norm of {abridged(others)}: give bounds in place of fractions")
    return chosen


def runs_per_gpu(run_bytes: int) -> int:
    """A small run leaves a GPU idle between its kernels, so several share one."""
    return SMALL_RUNS_PER_GPU if run_bytes <= SMALL_RUN_BYTES else 1


@torch.no_grad()
def _values_in_training(model: nn.Module, x: Tensor, batch_size: int) -> int:
    """Count the parameters, and the outputs of every layer for one batch. It leaves hooks on the model."""
    outputs = []
    for module in model.modules():
        if not any(module.children()):
            module.register_forward_hook(lambda _, __, y: outputs.append(y.numel() if isinstance(y, Tensor) else 0))
    model.eval()(x)
    return sum(parameter.numel() for parameter in model.parameters()) + sum(outputs) * batch_size // len(x)
