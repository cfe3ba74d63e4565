"""``lipreg demo`` and ``lipreg study``."""

import shlex
from argparse import Namespace
from dataclasses import replace
from typing import Any

from lipreg.study import Study, default_methods, penalty

DATA_OPTIONS = (
    "target",
    "drop",
    "categorical",
    "decimal",
    "task",
    "data_dir",
    "max_train_rows",
    "batch_size",
    "noise_kind",
)


def run(options: Namespace) -> int:
    """Run the study and print its results. The status is 1 if a run failed, or none finished."""
    study = demo() if options.command == "demo" else _from_options(options)
    if options.accelerator:
        study = replace(study, trainer_args={"accelerator": options.accelerator})
    results = study.run(options.out, workers=options.workers, ray=options.ray)
    print(results)
    places = {
        **results.model_commands(),
        "Report": results.path / "report.html",
        "Gains": results.path / "gains.csv",
        "Every run": results.path / "runs.csv",
        "Dashboard": f"tensorboard --logdir {shlex.quote(str(results.path / 'dashboard'))}",
    }
    for name, place in places.items():
        print(f"{name + ':':13}{place}")
    return int("failed" in set(results.runs["status"]) or not results.runs["selected"].any())


def demo() -> Study:
    """Every method on handwritten digits. Few strengths and short runs leave time for the seeds of a verdict."""
    methods = {name: replace(method, candidates=method.candidates[1:2]) for name, method in default_methods().items()}
    methods["jacobian"] = penalty("jacobian", 0.03, 0.1)
    return Study(
        "digits",
        methods=list(methods.values()),
        model_args={"hidden": (128, 128), "lr": 5e-3},
        epochs=12,
        seeds=8,
        attack_radius=0.3,
        title="Handwritten digits",
    )


def _from_options(options: Namespace) -> Study:
    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(options, name)) is not None}

    methods = default_methods(options.bounds)
    names = dict.fromkeys(options.methods or methods)
    if unknown := [name for name in names if name not in methods]:
        raise ValueError(f"unknown method {', '.join(unknown)}: choose from {', '.join(methods)}")
    if options.bounds and not any(name.startswith(("projection", "clip")) for name in names):
        raise ValueError("--bounds is for the projections, but --methods names none, such as projection-linf")
    study = Study(
        options.source,
        data_args=given(*DATA_OPTIONS),
        model_args=given("hidden", "lr"),
        **given("noise", "seeds", "epochs", "model", "select", "scores", "test_noise", "attack_radius"),
    )
    usable = {method.name for method in study.methods}  # the user's own network may have no dropout
    return replace(study, methods=[methods[name] for name in names if options.methods or methods[name].name in usable])
