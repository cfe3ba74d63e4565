import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lipreg.cli import main, studies
from lipreg.study import Results, default_methods

STUDY = shlex.split(
    "study table.csv --target kind --drop id --hidden 8 --methods dropout projection-linf --seeds 2 --scores accuracy"
)


@pytest.fixture(autouse=True)
def table():
    size = np.random.default_rng(0).normal(size=300)
    pd.DataFrame({"id": range(300), "size": size, "kind": np.where(size > 0, "big", "small")}).to_csv(
        "table.csv", index=False
    )


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("lipreg.study.report.write_page", lambda results: None)
    monkeypatch.setattr("lipreg.study.report.write_dashboard", lambda results: None)


def test_the_demo_shows_every_method_and_can_be_run_twice(monkeypatch, capsys):
    short = replace(studies.demo(), epochs=1, seeds=1, model_args={"hidden": (8,)}, scores=())
    monkeypatch.setattr(studies, "demo", lambda: short)
    assert main(["demo"]) == 0
    first = capsys.readouterr()
    assert all(method.name in first.out for method in default_methods().values())
    assert "100%" in first.err
    (folder,) = Path("runs").iterdir()
    assert f"tensorboard --logdir {folder / 'dashboard'}" in first.out
    assert main(["demo"]) == 0
    assert capsys.readouterr().out == first.out


def test_options_reach_the_study_and_the_printed_command_is_quoted(capsys):
    options = shlex.split("--noise-kind label --select loss --accelerator cpu --test-noise 2 --attack-radius 0.1")
    assert (
        main(
            [*STUDY, "--epochs", "1", "--bounds", "4", "--bounds", "2", "--noise", "0.5", *options, "--out", "my $runs"]
        )
        == 0
    )
    assert shlex.split(capsys.readouterr().out.splitlines()[-1])[-1] == str(Path("my $runs/dashboard"))
    results = Results("my $runs")
    assert results.manifest["about"]["input"] == ["size"]
    settings = results.manifest["settings"]
    assert (settings["data_args"]["noise_kind"], settings["trainer_args"]) == ("label", {"accelerator": "cpu"})
    assert (settings["select"], settings["test_noise"], settings["attack_radius"]) == ("loss", 2, 0.1)
    assert set(results.runs["noise"]) == {0.5}
    assert {"4", "2"} < set(results.runs["strength"])
    assert results.trials[-1][1]["bounds"] == {"network.1": 2.0, "network.3": 2.0}


@pytest.mark.parametrize("target", ["kind", "price"])
def test_two_commands_lead_from_a_spreadsheet_to_predictions(target, capsys):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"size": random.normal(50, 10, 220), "city": random.choice(["Graz", "Lyon"], 220)})
    price = 1000 + 20 * table["size"] + 300 * (table["city"] == "Graz")
    truth = price if target == "price" else pd.Series(np.where(price > 2150, "dear", "cheap"))
    table.assign(**{target: truth})[:200].to_excel("sales.xlsx", index=False)
    table[["city", "size"]][200:].to_excel("new.xlsx", index=False)

    quickly = "--methods l2 --hidden 16 --lr 0.05 --epochs 10 --seeds 1 --workers 1"
    assert main(shlex.split(f"study sales.xlsx --target {target} --out sales {quickly}")) == 0
    assert "lipreg predict sales new_rows.csv --out predictions.csv" in capsys.readouterr().out
    Path("sales.xlsx").unlink()
    assert main(shlex.split("predict sales new.xlsx --out predictions.csv")) == 0

    predictions, truth = pd.read_csv("predictions.csv"), truth[200:].to_numpy()
    if target == "price":
        assert np.abs(predictions["prediction"] - truth).mean() < 0.25 * price.std()
    else:
        assert list(predictions) == ["prediction", "probability_cheap", "probability_dear"]
        assert (predictions["prediction"] == truth).mean() >= 0.9


def test_a_study_in_which_nothing_finishes_has_status_1(capsys):
    assert main([*STUDY, "--epochs", "1", "--lr", "1e30", "--workers", "1"]) == 1
    assert "diverged" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_study_leaves_no_worker_and_resumes_to_the_same_table(request):
    arguments = [*STUDY, "--epochs", "4", "--workers", "2", "--out"]
    environment = os.environ | {"PYTHONPATH": str(request.config.rootpath)}
    command = [sys.executable, "-m", "lipreg", *arguments, "killed"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        while len(list(Path("killed").glob("records/*.json"))) < 2:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
        process.communicate(timeout=30)  # the output ends only once each worker has gone too
    kept = {file: file.stat().st_mtime_ns for file in Path("killed").glob("records/*.json")}
    assert len(kept) < 12

    assert main([*arguments, "killed"]) == main([*arguments, "undisturbed"]) == 0
    killed, undisturbed = (pd.read_csv(f"{out}/runs.csv", dtype=str) for out in ("killed", "undisturbed"))
    pd.testing.assert_frame_equal(killed.drop(columns="seconds"), undisturbed.drop(columns="seconds"))
    assert kept == {file: file.stat().st_mtime_ns for file in kept}
    assert len(list(Path("killed").glob("tensorboard/*/*/*"))) == len(killed)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("demo --seeds 2", "unrecognized arguments: --seeds 2"),
        ("demo --workers 0", "workers must be"),
        ("demo --out table.csv", "table.csv"),
        ("study digts", "digits"),
        ("study missing.csv --target kind", "missing.csv"),
        ("study table.csv", "target"),
        ("study table.csv --target knid", "kind"),
        ("study digits --noise -1", "noise must be"),
        ("study digits --seeds many", "--seeds"),
        ("study digits --methods l3", "projection-linf"),
        ("study digits --bounds 0", "positive"),
        ("study digits --bounds 4 --methods spectral-norm", "--bounds is for the projections"),
        ("study digits --model VGG19", "shape"),
        ("study digits --select r2", "attacked_accuracy"),
        ("study digits --model json:nothing", "json:nothing"),
        ("study digits --noise 2 --noise-kind label", "noise"),
        ("predict . table.csv", "neither a study"),
        ("study digits --hidden -3", "-3"),
    ],
)
def test_a_mistake_ends_in_one_line(command, message, capsys):
    with pytest.raises(SystemExit) as exit_:
        sys.exit(main(shlex.split(command)))
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_.value.code == 2
    assert line.startswith("lipreg: error: ")
    assert message in line
    assert not Path("runs").exists()


def test_the_help_names_every_method(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        main(["study", "--help"])
    assert ", ".join(default_methods()) in capsys.readouterr().out
