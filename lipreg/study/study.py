"""Declare a study, and run what is left of it."""

import inspect
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from tqdm import tqdm

from lipreg.checks import number, one_of, whole_number
from lipreg.data import NoisyDataModule
from lipreg.layers import registrations
from lipreg.prediction.stored import ARCHITECTURES, Builder
from lipreg.study import cluster, manifest
from lipreg.study.duration import run_seconds
from lipreg.study.events import slug, write_events
from lipreg.study.folder import Folder
from lipreg.study.local import count_workers, run_locally
from lipreg.study.methods import Method, default_methods, early_stopping, from_plain, united, unregularized
from lipreg.study.network import find, is_architecture
from lipreg.study.plan import KEPT_SEED, Run, Trial, check_size, digest, trials, waves
from lipreg.study.recipe import Recipe
from lipreg.study.results import Results
from lipreg.study.scores import FURTHER_SCORES, Scoring
from lipreg.study.training import Executor, Job
from lipreg.study.winner import keep_winner


@dataclass
class Study:
    """Methods x strengths x noise levels x seeds, for one architecture on one data set.

    Attributes:
        source: The data: anything that `NoisyDataModule` takes.
        data_args: Further arguments of `NoisyDataModule`, such as ``target`` and ``batch_size``.
        methods: What to compare, by default `default_methods`. No regularizer and early stopping are always added.
        noise: The levels of noise on the training split.
        seeds: How many times to repeat everything. A seed sets the split, the noise, the first weights and the order.
        epochs: The length of each run.
        model: The name of an architecture in ``lipreg.models``, or a subclass of one; or any callable that builds an
            ``nn.Module`` from the input shape and the number of classes, or its name as ``"module:function"``.
        model_args: Its arguments, to which each method adds its own.
        trainer_args: Further arguments of the Trainer, such as ``precision`` or ``accelerator``.
        threads: The CPU threads of each run. Rounding depends on it, so it belongs to the settings.
        title: The heading of the results.
        published: Test scores to print beside the results, by method name.
        select: The score on which validation chooses strengths and the model: ``"loss"``, or one of those in
            ``scores``. By default accuracy, or R squared for a continuous target.
        scores: What to measure beside that default: ``"noisy_accuracy"``, ``"attacked_accuracy"`` and
            ``"calibration_error"``, or ``"noisy_r2"``. By default all that apply, or a continued folder's.
        test_noise: The deviation of the test-time noise, as a share of each feature's.
        attack_radius: The attack's l2 radius, as a share of the rows' root-mean-square distance from their mean.
        keep_model: Whether the folder gets the winner, for `lipreg.predict`.
    """

    source: Any
    data_args: Mapping[str, Any] = field(default_factory=dict)
    methods: Sequence[Method] = None  # type: ignore[assignment]
    noise: Sequence[float] = (0.0,)
    seeds: int = 5
    epochs: int = 30
    model: str | Builder = "MLP"
    model_args: Mapping[str, Any] = field(default_factory=dict)
    trainer_args: Mapping[str, Any] = field(default_factory=dict)
    threads: int = 1
    title: str = ""
    published: Mapping[str, float] = field(default_factory=dict)
    select: str | None = None
    scores: Sequence[str] | None = None
    test_noise: float = 0.5
    attack_radius: float = 0.15
    keep_model: bool = True

    def __post_init__(self) -> None:
        for name in ("seeds", "epochs", "threads"):
            setattr(self, name, whole_number(name, getattr(self, name)))
        levels = self.noise if isinstance(self.noise, Iterable) else [self.noise]
        self.noise = sorted({number("noise", level, zero=True) for level in levels})
        if not self.noise:
            raise ValueError("noise must be one or more levels, got none")
        self.test_noise = number("test_noise", self.test_noise)
        self.attack_radius = number("attack_radius", self.attack_radius)
        if not callable(self._builder):
            raise ValueError(
                f"unknown model {self.model!r}: choose from {', '.join(ARCHITECTURES)}, or give a function that builds "
                "a network, or its name as module:function"
            )
        if taken := self.trainer_args.keys() & {"max_epochs", "callbacks", "logger"}:
            raise ValueError(f"trainer_args cannot set {' or '.join(sorted(taken))}: the study's epochs and methods do")
        if taken := self.data_args.keys() & {"noise", "seed"}:
            raise ValueError(f"data_args cannot set {' or '.join(sorted(taken))}: use the study's noise and seeds")
        if self.methods is None:
            has_dropout = _takes_dropout(self._builder)
            self.methods = [method for name, method in default_methods().items() if name != "dropout" or has_dropout]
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
        check_size(self.methods, self.noise, self.seeds)

    def run(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        workers: int | None = None,
        ray: str | None = None,
        progress: bool = True,
    ) -> Results:
        """Train what is not yet in the folder, try failed runs again, keep the winner, and write the report.

        Args:
            out: The folder. By default one under ``runs/``, named after the data and the settings. If it holds this
                study with other seeds or methods, it keeps those and gains the new ones.
            workers: How many runs go at once on this machine. By default as many as its cores, GPUs and memory serve.
            ray: The address of a Ray cluster to run on, in place of this machine.
            progress: Whether to show a progress bar with the time left.

        Raises:
            FileExistsError: The folder holds other files, or a study with other data or settings.
        """
        study = self._added_to(out)
        recipe = study._recipe()
        fingerprints = list(manifest.fingerprints(recipe.data, study.seeds))
        content = study._manifest(recipe, fingerprints[-1])
        run_bytes = recipe.rehearse(trial.run for trial in trials(study.methods, study.noise[-1:], 1))

        local = partial(run_locally, recipe, workers=count_workers(recipe, run_bytes, workers))
        where: AbstractContextManager[Executor] = (
            nullcontext(local) if ray is None else cluster.connect(ray, recipe, run_bytes)
        )
        with where as executor:
            folder = Folder(out or Path("runs", f"{slug(self._source_name)}-{digest(content['settings'])}"))
            folder.claim(content, fingerprints)
            _complete(
                folder, list(trials(study.methods, study.noise, study.seeds)), executor, self.keep_model, progress
            )
            if self.keep_model:
                keep_winner(folder, recipe, executor, {**self._source_args, **self.data_args})
        results = Results(folder.path)
        results.write()
        return results

    def expected_seconds(self, out: str | os.PathLike[str] | None = None, *, workers: int | None = None) -> float:
        """Roughly how long `run` would train on this machine, from a few timed steps of each method.

        The arguments are those of `run`. Runs that have ended in ``out``, if it is given, do not count.
        """
        records = Folder(out).records() if out else {}
        counted = {name for name, record in records.items() if record["status"] != "failed"}
        study = self._added_to(out)
        alike: dict[tuple[str, bool], list[Run]] = defaultdict(list)  # by method, and by whether they are constrained
        for trial in trials(study.methods, study.noise, study.seeds):
            for run in filter(None, (trial.run.reference, trial.run)):
                if run.name not in counted:
                    counted.add(run.name)  # several methods may share it
                    alike[trial.method, bool(run.constraint)].append(run)
        if not alike:
            return 0.0
        recipe = study._recipe()
        workers = count_workers(recipe, recipe.rehearse(runs[0] for runs in alike.values()), workers)
        seconds = sum(len(runs) * run_seconds(recipe, runs[0]) for runs in alike.values())
        return seconds / min(workers, sum(map(len, alike.values())))

    @property
    def _builder(self) -> Any:
        if not isinstance(self.model, str):
            return self.model
        return find(self.model) if ":" in self.model else ARCHITECTURES.get(self.model)

    @property
    def _source_args(self) -> dict[str, str]:
        """The source, if it has a name, or a path that can be written out in full."""
        if not isinstance(self.source, str | os.PathLike):
            return {}
        path = Path(self.source).expanduser()
        return {"source": str(path.absolute() if path.suffix else self.source)}

    @property
    def _source_name(self) -> str:
        return Path(self._source_args.get("source", "data")).name

    def _added_to(self, out: str | os.PathLike[str] | None) -> "Study":
        """This study, with the seeds and methods of the one in that folder, if it holds one."""
        if not (out and Folder(out).holds_study):
            return self
        earlier = Folder(out).manifest()
        settings = earlier["settings"]
        return replace(
            self,
            methods=united(from_plain(settings["methods"]), self.methods),
            seeds=max(self.seeds, settings["seeds"]),
            scores=settings["scores"] if self.scores is None else self.scores,
            published={**earlier["published"], **self.published},
        )

    def _recipe(self) -> Recipe:
        data = NoisyDataModule(self.source, **{"eval_batch_size": 1024, **self.data_args})
        data.prepare_data()
        data.source = None  # it has been read, and workers may have no way to reach it
        main = manifest.main_score(data.variant(noise=self.noise[-1], seed=0))  # also refuses too much label noise
        further = FURTHER_SCORES[main]
        select = one_of("select", self.select or main, (main, *further, "loss"))
        asked = further if self.scores is None else [self.scores] if isinstance(self.scores, str) else self.scores
        wanted = {select, *(one_of("each of scores", name, (main, *further)) for name in asked)}
        scoring = Scoring(select, [name for name in further if name in wanted], self.test_noise, self.attack_radius)
        layers = [] if self._builder in ARCHITECTURES.values() else registrations()
        return Recipe(
            data, self._builder, self.model_args, self.trainer_args, self.epochs, self.threads, scoring, layers
        )

    def _manifest(self, recipe: Recipe, fingerprint: str) -> dict[str, Any]:
        target = self.data_args.get("target")
        return {
            "title": self.title or self._source_name + (f": {target}" if target else ""),
            "published": dict(self.published),
            **manifest.description(recipe, self._source_name if self._source_args else type(self.source).__name__),
            "settings": manifest.settings(
                recipe, self.data_args, self.methods, data=fingerprint, noise=self.noise, seeds=self.seeds
            ),
        }


def _takes_dropout(model: Builder) -> bool:
    return is_architecture(model) or "dropout" in inspect.signature(model).parameters


def _complete(folder: Folder, planned: Sequence[Trial], executor: Executor, keep_model: bool, progress: bool) -> None:
    """Give each run that has no outcome yet to the executor, and store each record as it comes."""
    records, served = folder.records(), defaultdict(list)
    for trial in planned:
        served[trial.run.name].append(trial)

    def is_due(run: Run) -> bool:
        record = records.get(run.name, {"status": "failed"})
        if record["status"] == "finished":  # a method that is new to the folder may need the run's best epoch
            return any(trial.stage not in record for trial in served[run.name])
        return record["status"] == "failed"

    def job(run: Run) -> Job:
        keep_best = any(trial.candidate.early_stopping for trial in served[run.name])
        keep_weights = keep_model and run.seed == KEPT_SEED
        reference = records[run.reference.name].get("last") if run.reference else None
        return Job(run, keep_best, keep_weights, reference, folder.checkpoint(run.name, keep_best))

    every = waves(planned)
    due = [[run for run in runs if is_due(run)] for runs in every]
    total, left = sum(map(len, every)), sum(map(len, due))
    with tqdm(total=total, initial=total - left, unit="run", smoothing=0, disable=not progress) as bar:
        for runs in due:
            with closing(executor([job(run) for run in runs])) as outcomes:
                for (run, *_), record in outcomes:
                    bar.update()
                    if (earlier := records.get(run.name, {})).get("status") == "finished":
                        if "error" in record:
                            rank_zero_warn(f"A run could not be repeated for its best epoch: {record['error']}")
                            continue
                        record.update(earlier)  # a repetition only adds to the results
                    write_events(folder.path, served[run.name], record)
                    folder.save_weights(run.name, record.pop("weights", {}))
                    folder.save(run.name, record)
                    records[run.name] = record
