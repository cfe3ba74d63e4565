"""The content of ``study.json``: all that the results depend on, and what a reader needs to know of the data."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import lightning
import torch

from lipreg.data import NoisyDataModule
from lipreg.study.methods import Method
from lipreg.study.plan import Run, digest
from lipreg.study.recipe import Recipe


def fingerprints(source: NoisyDataModule, seeds: int) -> Iterator[str]:
    """A hash of the splits of the first seed, then of the first two, and so on."""
    fingerprint = hashlib.sha256()
    for seed in range(seeds):
        data = source.variant(noise=0.0, seed=seed)
        for split in (data.train, data.val, data.test):
            if len(split) < 2:
                raise ValueError(f"a study needs 2 or more rows in each split, but one has {len(split)}")
            fingerprint.update(split.x.contiguous().numpy().data)
            fingerprint.update(split.y.contiguous().numpy().data)
        yield fingerprint.hexdigest()


def settings(recipe: Recipe, data_args: Mapping[str, Any], methods: Sequence[Method], **others: Any) -> dict[str, Any]:
    """What the results depend on, as plain data."""
    result = {
        "data_args": {key: value for key, value in sorted(data_args.items()) if key != "data_dir"},
        "model": _model_name(recipe),
        "model_args": dict(sorted(recipe.model_args.items())),
        "trainer_args": dict(sorted(recipe.trainer_args.items())),
        "epochs": recipe.epochs,
        "threads": recipe.threads,
        **others,
        **asdict(recipe.scoring),
        "methods": [asdict(method) for method in methods],
    }
    for name, value in result.items():
        json.dumps(value, default=partial(_refuse_to_store, name))
    return result


def description(recipe: Recipe, source: str) -> dict[str, Any]:
    """The main ``score``, the ``sample`` on which gains are judged, and ``about``, which is for people."""
    data = recipe.clean_data()
    train, val, test = len(data.train), len(data.val), len(data.test)
    attacks = "attacked_accuracy" in recipe.scoring.scores
    return {
        "score": main_score(data),
        "sample": {
            "test_rows": test,
            "overlap": 1.0 if data.fixed_test_set else min(1.0, test / train),
            "guess": data.test.y.bincount().max().item() / test if data.num_classes else 0.0,
        },
        "about": {
            "source": source,
            "rows": f"{train:,} train, {val:,} validation, {test:,} test",
            "input": data.feature_names or data.input_shape,
            "classes": data.classes and list(map(str, data.classes)),
            "attack": attacks and f"an l2 radius of {recipe.scoring.radius(data):.3g} in the model's input, for seed 0",
            "software": f"torch {torch.__version__}, Lightning {lightning.__version__}",
        },
    }


def main_score(data: NoisyDataModule) -> str:
    return "accuracy" if data.num_classes else "r2"


def _model_name(recipe: Recipe) -> str:
    """The model's name. For a function, which may be a ``<lambda>``, it includes a hash of the layers it builds."""
    if not recipe.has_own_network:
        return recipe.model.__name__
    with recipe.isolated():
        model = recipe.build(Run(0.0, 0, {}, {}), recipe.clean_data())
    layers = [(name, type(module).__name__, _options(module)) for name, module in model.network.named_modules()]
    shapes = [tuple(parameter.shape) for parameter in model.parameters()]
    return f"{getattr(recipe.model, '__name__', 'network')} (layers {digest([layers, shapes])})"


def _options(module: torch.nn.Module) -> dict[str, Any]:
    public = {name: value for name, value in vars(module).items() if name != "training" and not name.startswith("_")}
    return {name: value for name, value in sorted(public.items()) if isinstance(value, int | float | str)}


def _refuse_to_store(setting: str, value: object) -> None:
    raise TypeError(f"{setting} is stored as JSON, so use plain numbers, text, lists and dicts in place of {value!r}")
