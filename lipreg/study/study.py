"""Declare a study, and run what is left of it."""

import hashlib
import inspect
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from tqdm import tqdm

from lipreg.checks import number, whole_number
from lipreg.data import NoisyDataModule
from lipreg.models.base import Architecture
from lipreg.study import cluster
from lipreg.study.events import slug, write_events
from lipreg.study.folder import Folder
from lipreg.study.local import count_workers, run_locally
from lipreg.study.methods import Method, default_methods, early_stopping, unregularized
from lipreg.study.plan import Run, Trial, digest, trials, waves
from lipreg.study.recipe import ARCHITECTURES, Recipe
from lipreg.study.results import Results
from lipreg.study.training import Executor, Job

MOST_TRIALS = 100_000


@dataclass
class Study:
    """Methods x strengths x noise levels x seeds, for one architecture on one data set.

    Attributes:
        source: The data: anything that `NoisyDataModule` takes.
        data_args: Further arguments of `NoisyDataModule`, such as ``target`` and ``batch_size``.
        methods: What to compare. No regularizer and early stopping are added unless they are listed.
        noise: The levels of noise on the training split.
        seeds: How many times to repeat everything. A seed sets the split, the noise, the first weights and the order.
        epochs: The length of each run.
        model: The name of an architecture in ``lipreg.models``, or a subclass of one.
        model_args: Its arguments, to which each method adds its own.
        trainer_args: Further arguments of the Trainer, such as ``precision``.
        threads: The CPU threads of each run. Rounding depends on it, so it belongs to the settings.
        title: The heading of the results.
        published: Test scores to print beside the results, by method name.
    """

    source: Any
    data_args: Mapping[str, Any] = field(default_factory=dict)
    methods: Sequence[Method] = field(default_factory=lambda: list(default_methods().values()))
    noise: Sequence[float] = (0.0,)
    seeds: int = 3
    epochs: int = 30
    model: str | type[Architecture] = "MLP"
    model_args: Mapping[str, Any] = field(default_factory=dict)
    trainer_args: Mapping[str, Any] = field(default_factory=dict)
    threads: int = 1
    title: str = ""
    published: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("seeds", "epochs", "threads"):
            setattr(self, name, whole_number(name, getattr(self, name)))
        levels = self.noise if isinstance(self.noise, Iterable) else [self.noise]
        self.noise = sorted({number("noise", level, zero=True) for level in levels})
        if not self.noise:
            raise ValueError("noise must be one or more levels, got none")
        is_subclass = inspect.isclass(self.model) and issubclass(self.model, Architecture)
        if not is_subclass and self.model not in ARCHITECTURES:
            raise ValueError(f"unknown model {self.model!r}: choose from {', '.join(ARCHITECTURES)}, or subclass one")
        if taken := self.trainer_args.keys() & {"max_epochs", "callbacks", "logger"}:
            raise ValueError(f"trainer_args cannot set {' or '.join(sorted(taken))}: the study's epochs and methods do")
        if taken := self.data_args.keys() & {"noise", "seed"}:
            raise ValueError(f"data_args cannot set {' or '.join(sorted(taken))}: use the study's noise and seeds")
        self.methods = [self.methods] if isinstance(self.methods, Method) else list(self.methods)
        if wrong := [method for method in self.methods if not isinstance(method, Method)]:
            raise TypeError(f"methods must be like [dropout(0.5), projection('inf')], but one is {wrong[0]!r}")

        listed = [method.candidates for method in self.methods]
        self.methods = [*(m for m in (unregularized(), early_stopping()) if m.candidates not in listed), *self.methods]
        names = [method.name for method in self.methods]
        if len(set(names)) < len(names):
            raise ValueError(f"methods need different names, which .named() gives, got {names}")
        if unknown := self.published.keys() - names:
            raise ValueError(f"published names {sorted(unknown)}, but the methods are {names}")
        size = sum(len(method.candidates) for method in self.methods) * len(self.noise) * self.seeds
        if size > MOST_TRIALS:
            raise ValueError(f"a study holds at most {MOST_TRIALS:,} runs, and this one has {size:,}")

    def run(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        workers: int | None = None,
        ray: str | None = None,
        progress: bool = True,
    ) -> Results:
        """Train what is not yet in the folder, try failed runs again, and write the report.

        Args:
            out: The folder. By default one under ``runs/``, named after the data and the settings.
            workers: How many runs go at once on this machine. By default one for each GPU, or else each core.
            ray: The address of a Ray cluster to run on, in place of this machine.
            progress: Whether to show a progress bar with the time left.

        Raises:
            FileExistsError: The folder holds anything but this same study on this same data.
        """
        workers = None if workers is None else whole_number("workers", workers)
        recipe = self._recipe()
        manifest = self._manifest(recipe)
        planned = list(trials(self.methods, self.noise, self.seeds))
        run_bytes = recipe.rehearse(trial.run for trial in trials(self.methods, self.noise[:1], 1))
        workers = count_workers(recipe, run_bytes, workers)

        local: AbstractContextManager[Executor] = nullcontext(partial(run_locally, recipe, workers=workers))
        with local if ray is None else cluster.connect(ray, recipe, run_bytes) as executor:
            folder = Folder(out or Path("runs", f"{slug(self._source_name)}-{digest(manifest['settings'])}"))
            folder.claim(manifest)
            _complete(folder, planned, executor, progress)
        results = Results(folder.path)
        results.write()
        return results

    @property
    def _source_name(self) -> str:
        return Path(self.source).name if isinstance(self.source, str | os.PathLike) else "data"

    def _recipe(self) -> Recipe:
        data = NoisyDataModule(self.source, **{"eval_batch_size": 1024, **self.data_args})
        data.prepare_data()
        data.source = None  # it has been read, and workers may have no way to reach it
        model = ARCHITECTURES[self.model] if isinstance(self.model, str) else self.model
        return Recipe(data, model, self.model_args, self.trainer_args, self.epochs, self.threads)

    def _manifest(self, recipe: Recipe) -> dict[str, Any]:
        """The content of ``study.json``. Its ``settings`` are all that the results depend on."""
        fingerprint = hashlib.sha256()
        for seed in range(self.seeds):
            data = recipe.data.variant(noise=0.0, seed=seed)
            for split in (data.train, data.val, data.test):
                if len(split) < 2:
                    raise ValueError(f"a study needs 2 or more rows in each split, but one has {len(split)}")
                fingerprint.update(split.x.contiguous().numpy().data)
                fingerprint.update(split.y.contiguous().numpy().data)
        settings = {
            "data": fingerprint.hexdigest(),
            "data_args": {key: value for key, value in sorted(self.data_args.items()) if key != "data_dir"},
            "model": recipe.model.__name__,
            "model_args": dict(sorted(self.model_args.items())),
            "trainer_args": dict(sorted(self.trainer_args.items())),
            **{name: getattr(self, name) for name in ("epochs", "noise", "seeds", "threads")},
            "methods": [asdict(method) for method in self.methods],
        }
        for name, value in settings.items():
            json.dumps(value, default=partial(_refuse_to_store, name))
        target = self.data_args.get("target")
        return {
            "title": self.title or self._source_name + (f": {target}" if target else ""),
            "score": "r2" if data.num_classes is None else "accuracy",
            "published": dict(self.published),
            "about": {
                "rows": f"{len(data.train):,} train, {len(data.val):,} validation, {len(data.test):,} test",
                "input": data.feature_names or data.input_shape,
                "classes": data.classes and list(map(str, data.classes)),
                "software": f"torch {torch.__version__}, Lightning {lightning.__version__}",
            },
            "settings": settings,
        }


def _complete(folder: Folder, planned: Sequence[Trial], executor: Executor, progress: bool) -> None:
    """Give each run that has no outcome yet to the executor, and store each record as it comes."""
    records = {name: record for name, record in folder.records().items() if record["status"] != "failed"}
    served = defaultdict(list)
    for trial in planned:
        served[trial.run.name].append(trial)

    def job(run: Run) -> Job:
        keep_best = any(trial.candidate.early_stopping for trial in served[run.name])
        return Job(run, keep_best, records[run.reference.name].get("last") if run.reference else None)

    stages = waves(planned)
    with tqdm(total=sum(map(len, stages)), initial=len(records), unit="run", smoothing=0, disable=not progress) as bar:
        for runs in stages:
            with closing(executor([job(run) for run in runs if run.name not in records])) as outcomes:
                for (run, *_), record in outcomes:
                    write_events(folder.path, served[run.name], record)
                    folder.save(run.name, record)
                    records[run.name] = record
                    bar.update()


def _refuse_to_store(setting: str, value: object) -> None:
    raise TypeError(f"{setting} is stored as JSON, so use plain numbers, text, lists and dicts in place of {value!r}")
