"""The stored model: weights, and a description in built-in values of everything else that a prediction needs.

A study keeps both in one safetensors file. A ``lipreg fit`` checkpoint has the description beside its state dict.
"""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import torch
from lightning.pytorch.utilities import rank_zero_warn
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lipreg import models
from lipreg.data import NoisyDataModule
from lipreg.data.preprocessing import Preprocessing
from lipreg.files import write_whole
from lipreg.models.base import Architecture
from lipreg.prediction.graph import BATCH, runner, trace

FORMAT = 1
MODEL_FILE = "model.safetensors"
CHECKPOINT_KEY = "lipreg_model"

Builder = Callable[[tuple[int, ...], int | None], nn.Module]
_SHIPPED = {
    name: kind for name, kind in vars(models).items() if isinstance(kind, type) and issubclass(kind, Architecture)
}


@dataclass(frozen=True)
class StoredModel:
    """A model that is ready to predict. Its probabilities are the softmax of ``forward(x) / temperature``."""

    forward: Callable[[Tensor], Tensor]
    preprocessing: Preprocessing
    temperature: float


def describe(model: nn.Module, data: NoisyDataModule) -> dict[str, Any]:
    """Return what it takes, beside the weights, to predict with ``model``. Training does not change it."""
    data.setup()
    description = {
        "format": FORMAT,
        "preprocessing": data.preprocessing.state(),
        "temperature": float(getattr(getattr(model, "objective", None), "temperature", 1.0)),
    }
    name = type(model).__name__
    if isinstance(model, Architecture) and _SHIPPED.get(name) is type(model):
        return description | {"architecture": name, "arguments": dict(model.hparams)}
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            return description | {"graph": trace(model, data.train[:BATCH][0])}
    except Exception as error:  # tracing runs the user's code
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        rank_zero_warn(f"Only the network's weights are stored ({reason}). Predict with lipreg.predict(network=...).")
        return description


def save_model(path: str | os.PathLike[str], model: nn.Module, data: NoisyDataModule) -> None:
    """Write ``model``, with the preprocessing of the ``data`` that it was trained on, to a safetensors file."""
    weights = {
        name: value.cpu().clone(memory_format=torch.contiguous_format)  # the format has no shared or strided tensors
        for name, value in model.state_dict().items()
    }
    write_whole(path, safetensors.torch.save(weights, {CHECKPOINT_KEY: json.dumps(describe(model, data))}))


def load_model(source: str | os.PathLike[str], network: Builder | None = None) -> StoredModel:
    """Open a study's folder, its model file, or a checkpoint. Nothing that the file names is imported."""
    path = _model_file(Path(source).expanduser())
    description, weights = _read(path)
    if not isinstance(description, dict):
        raise ValueError(f"{path} holds no preprocessing. A study and `lipreg fit` store it: train with one of them.")
    if (found := description.get("format")) != FORMAT:
        raise ValueError(f"{path} holds a model of format {found}, but this version of lipreg reads format {FORMAT}.")
    if network is None and not description.keys() & {"architecture", "graph"}:
        raise ValueError(f"{path} holds weights but no network. Give lipreg.predict its builder as network=.")
    try:
        preprocessing = Preprocessing.from_state(description["preprocessing"])
        with torch.random.fork_rng(devices=[]):
            forward = _forward(description, weights, preprocessing, network)
        return StoredModel(forward, preprocessing, description["temperature"])
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        fault = "does not fit the network" if network else "is damaged"
        raise ValueError(f"{path} {fault}: {type(error).__name__}: {error}") from error


def _forward(
    description: Mapping[str, Any], weights: Mapping[str, Tensor], preprocessing: Preprocessing, network: Builder | None
) -> Callable[[Tensor], Tensor]:
    if network is not None:
        model = network(tuple(preprocessing.encoder.shape), len(preprocessing.classes or ()) or None)
        if weights.keys() != model.state_dict().keys():  # it was trained inside a Classifier
            weights = {name.removeprefix("network."): value for name, value in weights.items()}
    elif "graph" in description:
        return runner(description["graph"], weights)
    else:
        model = _SHIPPED[description["architecture"]](**description["arguments"])
    model.load_state_dict(weights)
    return model.eval()


def _model_file(path: Path) -> Path:
    if path.is_file():
        return path
    if (path / MODEL_FILE).is_file():
        return path / MODEL_FILE
    if not (manifest := path / "study.json").is_file():
        raise FileNotFoundError(f"{path} is neither a study's folder nor a checkpoint file.")
    try:
        is_first_format = json.loads(manifest.read_bytes())["format"] == 1
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{manifest} is damaged: {error}") from error
    if is_first_format:
        raise FileNotFoundError(f"{path} holds no model: a study of format 1 kept none. Run it in a new folder.")
    raise FileNotFoundError(f"{path} holds no model yet. Run the study again to finish it.")


def _read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                description = json.loads((file.metadata() or {}).get(CHECKPOINT_KEY, "null"))
            return description, safetensors.torch.load_file(path)
        checkpoint = dict(torch.load(path, "cpu", weights_only=True))
        return checkpoint.get(CHECKPOINT_KEY), checkpoint.get("state_dict", {})
    except (SafetensorError, UnpicklingError, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is no model or checkpoint of plain weights.") from error
