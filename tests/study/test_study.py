import itertools
import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_regression

from lipreg import LipschitzProjection, NoisyDataModule, layer_norms
from lipreg.models import MLP
from lipreg.models.base import Architecture
from lipreg.study import Results, batch_norm, default_methods, dropout, early_stopping, projection, unregularized, vary

pytestmark = pytest.mark.usefixtures("no_page")


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Results, "write", lambda self: None)
        return tiny().run(tmp_path_factory.mktemp("study"), workers=1)


def untimed(results):
    return results.runs.drop(columns="seconds")


def by_hand(study, seed, epochs, callbacks=()):
    data = NoisyDataModule(study.source, noise=1.0, seed=seed, **study.data_args)
    data.setup()
    torch.manual_seed(seed)
    model = MLP(data.input_shape, data.num_classes, **study.model_args)
    L.Trainer(max_epochs=epochs, callbacks=list(callbacks), barebones=True).fit(model, data)
    return model.eval(), data


def assert_scores(results, method, seed, model, data):
    row = results.runs.set_index(["method", "seed"]).loc[method, seed]
    for split in ("train", "val", "test"):
        x, y = getattr(data, split)[:]
        assert row[f"{split}_accuracy"] == pytest.approx((model(x).argmax(1) == y).float().mean().item())
        assert row[f"{split}_loss"] == pytest.approx(torch.nn.functional.cross_entropy(model(x), y).item(), rel=1e-5)
    assert row["lcnn"] == pytest.approx(model(x).square().sum(1).mean().item(), rel=1e-4)


def test_runs_equal_a_script_and_fractions_come_from_the_unconstrained_run(tiny, finished):
    free, data = by_hand(tiny(), 1, 4)
    assert_scores(finished, "None", 1, free, data)
    bounds = {layer: 0.5 * norm for layer, norm in layer_norms(free, "inf").items()}
    assert_scores(finished, "Projection l-inf", 1, *by_hand(tiny(), 1, 4, [LipschitzProjection(bounds, "inf")]))


def test_early_stopping_equals_training_to_the_best_epoch(tiny):
    study = tiny(methods=[], seeds=1, epochs=12)
    results = study.run(workers=1)
    history = results.trials[0][1]["history"]
    accuracy, loss = dict(history["val/accuracy"]), dict(history["val/loss"])
    best = max(accuracy, key=lambda epoch: (accuracy[epoch], -loss[epoch]))
    assert results.runs["epoch"].tolist() == [12, best]
    assert best < 12
    assert_scores(results, "Early stopping", 0, *by_hand(study, 0, best))


def test_workers_give_the_same_results(tiny, finished):
    pd.testing.assert_frame_equal(untimed(tiny().run(workers=2)), untimed(finished), check_exact=True)


def test_the_callers_state_is_left_alone(tiny):
    before = torch.get_rng_state(), torch.get_num_threads(), dict(os.environ)
    tiny(methods=[], seeds=1, epochs=1, threads=2).run(workers=1)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (torch.get_num_threads(), dict(os.environ)) == before[1:]


def test_every_default_method_changes_a_regression(tiny):
    methods = [replace(method, candidates=method.candidates[:1]) for method in default_methods().values()]
    results = tiny(source=make_regression(200, 4, random_state=0), methods=methods, noise=0, seeds=1, scores=None).run(
        workers=1
    )
    assert results.runs["test_r2"][0] > results.runs["test_noisy_r2"][0] > 0.5
    assert results.runs["test_r2"][0] > 0.9
    assert results.runs["test_loss"][1:].nunique() == len(methods) + 1
    assert "R-squared" in str(results)


def test_a_combination_takes_its_fractions_from_the_same_model(tiny):
    results = tiny(methods=[batch_norm() + projection(1, fractions=[0.5])], seeds=1).run(workers=1)
    record = results.trials[-1][1]
    assert len(record["bounds"]) == 3
    assert all(record["last"]["norms"]["l1"][layer] <= 1.001 * bound for layer, bound in record["bounds"].items())


@pytest.mark.parametrize("options", [{"fractions": [0.5], "layers": "*.3"}, {"fractions": [{"*.3": 0.5}]}])
def test_fractions_reach_only_the_selected_layers(tiny, options):
    (_, free), _, (_, bounded) = tiny(methods=[projection(1, **options)], seeds=1).run(workers=1).trials
    assert bounded["bounds"] == {"network.3": 0.5 * free["last"]["norms"]["l1"]["network.3"]}


def test_a_renamed_baseline_is_not_added_again(tiny):
    assert [method.name for method in tiny(methods=[unregularized().named("Plain")]).methods] == [
        "Early stopping",
        "Plain",
    ]


@pytest.mark.parametrize("methods", [dropout(0.5), (dropout(rate) for rate in [0.5])], ids=["alone", "generator"])
def test_methods_need_not_be_in_a_list(tiny, methods):
    assert [method.name for method in tiny(methods=methods).methods] == ["None", "Early stopping", "Dropout"]


class Unlucky(MLP):
    """Meets its fate in training, as long as the file ``cursed`` exists."""

    def __init__(self, input_shape, num_classes, fate="", **arguments):
        super().__init__(input_shape, num_classes, **arguments)
        self.fate = fate if Path("cursed").exists() else ""

    def training_step(self, batch, batch_idx):
        if self.fate == "raise":
            raise RuntimeError("out of luck")
        if self.fate == "interrupt":
            raise KeyboardInterrupt
        if self.fate == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().training_step(batch, batch_idx) * (np.nan if self.fate == "diverge" else 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker knows a test's class")
def test_bad_runs_are_recorded_and_only_failed_ones_are_tried_again(tiny):
    methods = [vary("Fate", "fate", "die", "raise", "diverge", "thrive"), vary("Late", "fate", "raise") + projection(1)]
    study = tiny(model=Unlucky, methods=methods, seeds=1)
    Path("cursed").touch()
    results = study.run(workers=2)
    fates = results.runs[results.runs["method"] == "Fate"]
    assert fates["status"].tolist() == ["failed", "failed", "diverged", "finished"]
    assert fates["selected"].tolist() == [False, False, False, True]
    for problem in ("process died", "RuntimeError: out of luck", "diverged", "3 failed: the unconstrained run"):
        assert problem in str(results)

    Path("cursed").unlink()
    assert study.run(workers=1).runs["status"].value_counts().to_dict() == {"finished": 8, "diverged": 1}


def test_ctrl_c_ends_the_study_and_keeps_what_is_done(tiny):
    Path("cursed").touch()
    with pytest.raises(KeyboardInterrupt):
        tiny(model=Unlucky, methods=[vary("Fate", "fate", "interrupt")], seeds=1).run("out", workers=1)
    assert Results("out").runs["status"].tolist() == ["finished", "finished", "pending"]


def test_a_finished_study_trains_nothing_again(tiny, finished, monkeypatch):
    monkeypatch.setattr("lipreg.study.local.train", None)
    again = tiny(title="A new title").run(finished.path, workers=1)
    pd.testing.assert_frame_equal(again.runs, finished.runs)


def test_more_seeds_and_methods_extend_a_folder_to_what_one_study_gives(tiny, finished):
    tiny(methods=[dropout(0.3)], seeds=1).run("out", workers=1)
    kept = {file: file.stat().st_mtime_ns for file in Path("out/records").iterdir()}
    tiny(methods=[projection("inf", fractions=[0.5])], seeds=2).run("out", workers=1)
    results = tiny(methods=[], seeds=1).run("out", workers=1)  # asking for less takes nothing away
    pd.testing.assert_frame_equal(untimed(results), untimed(finished), check_exact=True)
    assert results.model == finished.model
    assert kept == {file: file.stat().st_mtime_ns for file in kept}


def test_a_new_strength_joins_its_method_and_a_run_is_repeated_only_for_its_best_epoch(tiny):
    tiny(methods=[dropout(0.3)], seeds=1).run("out", workers=1)
    runs = tiny(methods=[dropout(0.1), dropout(0.3) + early_stopping()], seeds=1).run("out", workers=1).runs
    assert runs["strength"].tolist() == ["", "", "0.3", "0.1", "0.3"]
    assert runs["test_accuracy"].notna().all()


def test_a_repetition_that_fails_keeps_the_finished_run(tiny):
    fate = vary("Fate", "fate", "raise")
    before = tiny(model=Unlucky, methods=[fate], seeds=1).run("out", workers=1).runs
    Path("cursed").touch()
    with pytest.warns(UserWarning, match="could not be repeated.*out of luck"):
        after = tiny(model=Unlucky, methods=[fate + early_stopping()], seeds=1).run("out", workers=1).runs
    pd.testing.assert_frame_equal(after[:-1], before)
    assert (after["status"].iloc[-1], after["selected"].iloc[-1]) == ("pending", False)


def content(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "change",
    [
        {"epochs": 5},
        {"noise": [2.0]},
        {"methods": [projection("inf", fractions=[0.5], method="clip")]},
        {"select": "loss"},
        {"scores": ["calibration_error"]},
        {"test_noise": 1.0},
        {"model_args": {"hidden": (8,)}},
        {"data_args": {"batch_size": 16}},
        {"trainer_args": {"precision": "bf16-mixed"}},
    ],
)
def test_a_folder_with_other_settings_is_refused_and_untouched(tiny, finished, change):
    before = content(finished.path)
    with pytest.raises(FileExistsError, match=next(iter(change))):
        tiny(**change).run(finished.path)
    assert content(finished.path) == before


def test_a_folder_with_other_data_is_refused(tiny, finished):
    x, y = tiny().source
    x = x.copy()
    x[17, 3] += 0.01
    with pytest.raises(FileExistsError, match="other data"):
        tiny(source=(x, y)).run(finished.path)


def test_a_folder_with_other_files_is_refused(tiny):
    Path("runs.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="holds no study"):
        tiny().run(".")
    assert Path("runs.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": 10**9}, "at most 100,000"),
        ({"epochs": 1.5}, "epochs must be"),
        ({"noise": [np.nan]}, "noise must be"),
        ({"noise": []}, "noise must be"),
        ({"model": "ResNet"}, "choose from .*MLP"),
        ({"model": torch.nn.Linear, "model_args": {}}, r"Linear\(\(6,\), 2\) must build a network"),
        ({"model": lambda shape, classes: torch.nn.Linear(6, 3), "model_args": {}}, r"shape \(2, 2\)"),
        ({"model": lambda shape, classes: torch.nn.Linear(6, 2), "model_args": {}}, "dropout"),
        (
            {
                "model": lambda shape, classes: torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.Linear(6, 2)),
                "model_args": {},
                "methods": [projection(2, layers="LayerNorm")],
            },
            "give bounds in place of fractions",
        ),
        ({"select": "r2"}, "select must be 'accuracy', "),
        ({"scores": ["attack"]}, "attacked_accuracy"),
        ({"attack_radius": 0}, "attack_radius must be"),
        ({"data_args": {"noise_kind": "label"}, "noise": [0, 2]}, "noise"),
        ({"model_args": {"hidden": np.array([4])}}, r"model_args is stored as JSON.*array\(\[4\]\)"),
        ({"trainer_args": {"max_epochs": 3}}, "cannot set max_epochs"),
        ({"methods": ["dropout"]}, "methods must be like"),
        ({"methods": [dropout(0.1), dropout(0.2)]}, "different names"),
        ({"methods": [dropout(1.5)]}, "dropout"),
        ({"methods": [projection(1, bounds=[{"Conv*": 4}])]}, "matches no layer"),
        ({"model_args": {"width": 3}}, "width"),
        ({"trainer_args": {"precision": "12"}}, "12"),
        ({"trainer_args": {"devices": 0}}, "devices=0"),
        ({"data_args": {"seed": 1}}, "cannot set seed"),
        ({"data_args": {"val_split": 0.0}}, "in each split, but one has 0"),
        ({"published": {"Nome": 0.9}}, "Nome"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tiny, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny(**arguments).run()
    assert not list(Path().iterdir())


class Stop(BaseException):
    pass


def dropping(input_shape, num_classes):
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, num_classes))


def interrupt(study, folder, monkeypatch, after):
    """Stop the study once this many epochs have ended. Return a list that notes each epoch that starts later."""
    epochs, count = [], itertools.count()

    def note(model):
        if next(count) == after:
            raise Stop
        epochs.append(model.current_epoch)

    monkeypatch.setattr("lipreg.study.resuming.SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(Architecture, "on_train_epoch_start", note)
    with pytest.raises(Stop):
        study.run(folder, workers=1)
    epochs.clear()
    return epochs


@pytest.mark.parametrize(("after", "left"), [(3, [3, 4, 0, 1, 2, 3, 4]), (9, [4])])
def test_a_long_run_resumes_from_its_last_epoch_as_if_it_had_not_stopped(tiny, after, left, monkeypatch):
    methods = [projection(2, bounds=[1.0]) + early_stopping()]
    model = lambda *shapes: dropping(*shapes)  # noqa: E731 (pickle could not store it)
    study = tiny(methods=methods, seeds=1, epochs=5, model=model, model_args={"lr": 0.3}, keep_model=False)
    whole = study.run("whole", workers=1)
    epochs = interrupt(study, "stopped", monkeypatch, after)
    next(Path("stopped/unfinished").iterdir()).with_suffix(".draft").touch()  # as if killed while it saved
    monkeypatch.setattr("lipreg.study.resuming.SECONDS_BETWEEN_SAVES", 60)
    resumed = study.run("stopped", workers=1)
    assert epochs == left
    pd.testing.assert_frame_equal(untimed(resumed), untimed(whole), check_exact=True)
    assert [record["history"] for _, record in resumed.trials] == [record["history"] for _, record in whole.trials]
    assert not list(Path("stopped/unfinished").iterdir())


def test_a_damaged_checkpoint_is_named_and_kept(tiny, monkeypatch):
    interrupt(study := tiny(methods=[], seeds=1), "stopped", monkeypatch, after=2)
    (file := next(Path("stopped/unfinished").iterdir())).write_text("damaged")
    assert f"cannot resume from {file}" in study.run("stopped", workers=1).runs["error"][0]
    assert file.exists()


def test_the_expected_time_counts_the_steps_that_are_left(tiny, finished, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("lipreg.study.duration.time", SimpleNamespace(perf_counter=lambda: next(ticks) * 0.25))
    steps = (120 + 40 / 3) / 32  # of an epoch, with the validation rows at a third of the cost
    assert tiny().expected_seconds(workers=2) == pytest.approx(6 * 4 * steps * 0.25 / 2)
    assert tiny(seeds=3).expected_seconds(finished.path, workers=1) == pytest.approx(3 * 4 * steps * 0.25)
    assert tiny().expected_seconds(finished.path) == 0
    one_run = 4 * steps * 0.25
    assert tiny(methods=[], seeds=3).expected_seconds(finished.path, workers=1) == pytest.approx(3 * one_run)
    needs_reference = tiny(methods=[dropout(0.3) + projection(1, fractions=[0.5])], seeds=1)
    assert needs_reference.expected_seconds(workers=1) == pytest.approx(3 * one_run)
    accumulating = tiny(methods=[], seeds=1, trainer_args={"accumulate_grad_batches": 2})
    assert accumulating.expected_seconds(workers=1) == pytest.approx(one_run)
    diverging = tiny(methods=[projection(1, bounds=[1e30])], seeds=1, model_args={"hidden": (16,), "lr": 1e30})
    assert diverging.expected_seconds(workers=1) == pytest.approx(2 * one_run)
    with pytest.raises(ValueError, match="workers must be"):
        tiny().expected_seconds(workers=0)


def test_a_layer_that_cannot_be_constrained_is_named(tiny):
    def partly_parametrized(input_shape, num_classes):
        network = dropping(input_shape, num_classes)
        torch.nn.utils.parametrizations.weight_norm(network[0])
        return network

    study = tiny(methods=[projection(1, bounds=[1.0])], seeds=1, epochs=1, model=partly_parametrized, model_args={})
    with pytest.warns(UserWarning, match=r"free in every run: network.0 \(its weight is already parametrized\)"):
        replace(study, keep_model=False).run(workers=1)


def test_a_run_that_stopped_after_its_last_epoch_is_only_measured(tiny, monkeypatch):
    study = tiny(methods=[], seeds=1, keep_model=False)
    whole = study.run("whole", workers=1)
    with monkeypatch.context() as patch:
        patch.setattr("lipreg.study.resuming.SECONDS_BETWEEN_SAVES", 0)
        patch.setattr("lipreg.study.training._measure", mock.Mock(side_effect=Stop))
        with pytest.raises(Stop):
            study.run("stopped", workers=1)
    pd.testing.assert_frame_equal(untimed(study.run("stopped", workers=1)), untimed(whole), check_exact=True)


def test_a_stored_checkpoint_of_format_1_resumes(tiny, monkeypatch):
    """It is from the end of the second epoch of this study."""
    interrupt(study := tiny(methods=[], seeds=1, keep_model=False), "stopped", monkeypatch, after=2)
    (file,) = Path("stopped/unfinished").iterdir()
    shutil.copy(stored := Path(__file__).parent / "unfinished_1.ckpt", file)
    ((_, record), _) = study.run("stopped", workers=1).trials
    curves = torch.load(stored, weights_only=True)["callbacks"]["Resumable"]["curves"]
    assert dict(record["history"]["train/loss"][:2]) == curves["train/loss"]
    assert record["last"]["epoch"] == 4
