"""The stored model: weights, and a description in built-in values of everything else that a prediction needs.

A study keeps both in one safetensors file. A ``lipreg fit`` checkpoint has the description beside its state dict.
"""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import BadZipFile

import safetensors.torch
import torch
from lightning.pytorch.utilities import rank_zero_warn
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lipreg import models
from lipreg.checks import number
from lipreg.data import NoisyDataModule
from lipreg.data.memory import require_memory, require_memory_to_unzip
from lipreg.data.preprocessing import Preprocessing
from lipreg.files import write_whole
from lipreg.models.base import Architecture
from lipreg.prediction.graph import BATCH, runner, trace

FORMAT = 1
MODEL_FILE = "model.safetensors"
CHECKPOINT_KEY = "lipreg_model"

Builder = Callable[..., nn.Module]  # called with the input shape and the number of classes
ARCHITECTURES = {
    name: kind for name, kind in vars(models).items() if isinstance(kind, type) and issubclass(kind, Architecture)
}

_FAULTS = (AssertionError, AttributeError, LookupError, MemoryError, RuntimeError, TypeError, ValueError)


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
    if isinstance(model, Architecture) and ARCHITECTURES.get(name) is type(model):
        return description | {"architecture": name, "arguments": dict(model.hparams)}
    try:
        with torch.random.fork_rng(devices=[]):
            return description | {"graph": trace(model, data.train[:BATCH][0])}
    except Exception as error:  # tracing runs the user's code
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        rank_zero_warn(f"Only the network's weights are stored ({reason}). Predict with lipreg.predict(network=...).")
        return description


def save_model(path: str | os.PathLike[str], model: nn.Module, data: NoisyDataModule) -> None:
    """Write ``model``, with the preprocessing of the ``data`` that it was trained on, to a safetensors file."""
    write_whole(path, safetensors.torch.save(copy_weights(model), {CHECKPOINT_KEY: json.dumps(describe(model, data))}))


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return each weight in dense CPU memory of its own, as safetensors requires, also where the model ties two."""
    return {name: value.to("cpu", copy=True).contiguous() for name, value in model.state_dict().items()}


def load_model(source: str | os.PathLike[str], network: Builder | None = None) -> StoredModel:
    """Open a study's folder, its model file, or a checkpoint. Nothing that the file names is imported."""
    path = _model_file(Path(source).expanduser())
    description, weights = read_model_file(path)
    if not isinstance(description, dict):
        raise ValueError(f"{path} holds no preprocessing. A study and `lipreg fit` store it: train with one of them.")
    if (found := description.get("format")) != FORMAT:
        raise ValueError(f"{path} holds a model of format {found}, but this version of lipreg reads format {FORMAT}.")
    if network is None and not description.keys() & {"architecture", "graph"}:
        raise ValueError(f"{path} holds weights but no network. Give lipreg.predict its builder as network=.")
    try:
        # A weight may be an expanded view, and so far larger than the file.
        require_memory(sum(value.nbytes for value in weights.values()), "The network", "")
        preprocessing = Preprocessing.from_state(description["preprocessing"])
        with torch.random.fork_rng(devices=[]):
            forward = _forward(description, weights, preprocessing, network)
        return StoredModel(forward, preprocessing, number("temperature", description["temperature"]))
    except _FAULTS as error:
        fault = "does not fit the network" if network else "is damaged or too large"
        raise ValueError(f"{path} {fault}: {type(error).__name__}: {error}") from error


def _forward(
    description: Mapping[str, Any], weights: Mapping[str, Tensor], preprocessing: Preprocessing, network: Builder | None
) -> Callable[[Tensor], Tensor]:
    if network is not None:
        model = network(tuple(preprocessing.encoder.shape), len(preprocessing.classes or ()) or None)
        if weights.keys() != model.state_dict().keys():  # it was trained inside a Classifier
            weights = {name.removeprefix("network."): value for name, value in weights.items()}
        model.load_state_dict(weights)
        return model.eval()
    if "graph" in description:
        return runner(description["graph"], weights, preprocessing.encoder.shape)
    # Stored arguments could ask for any width and depth, so build without memory, and adopt the stored weights.
    with torch.device("meta"), _AtMostTensors(2 * len(weights)):
        model = ARCHITECTURES[description["architecture"]](**description["arguments"])
    model.load_state_dict(weights, assign=True)
    return model.float().eval()


class _AtMostTensors(TorchFunctionMode):
    """Stops the building of a model once its layers have made far more weights than there are to load."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.left = count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.left -= func is torch.empty
        if self.left < 0:
            raise ValueError("its arguments describe more layers than it has weights for")
        return func(*args, **kwargs or {})


def _model_file(path: Path) -> Path:
    if path.is_file():
        return path
    if (path / MODEL_FILE).is_file():
        return path / MODEL_FILE
    if not (path / "study.json").is_file():
        raise FileNotFoundError(f"{path} is neither a study's folder nor a checkpoint file.")
    raise FileNotFoundError(
        f"{path} holds no model: a study of format 1 kept none, nor does one that has not finished or has "
        "keep_model=False. Run it again with this folder as its --out to get one."
    )


def read_model_file(path: Path) -> tuple[Any, dict[str, Tensor]]:
    """Return the description, or None, and the weights of a safetensors file or a checkpoint."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                description = json.loads((file.metadata() or {}).get(CHECKPOINT_KEY, "null"))
            return description, safetensors.torch.load_file(path)
        require_memory_to_unzip(path)
        checkpoint = dict(torch.load(path, "cpu", weights_only=True))
        return checkpoint.get(CHECKPOINT_KEY), checkpoint.get("state_dict", {})
    except (SafetensorError, UnpicklingError, BadZipFile, EOFError, *_FAULTS) as error:
        raise ValueError(f"{path} is damaged or too large, or is no model or checkpoint of plain weights.") from error
