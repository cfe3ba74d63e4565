import importlib
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks import experiment, gouk_table1
from lipreg.data import NAMES
from lipreg.models import VGG19, SVHNNet
from lipreg.study import Results

MODULES = sorted(
    path.stem for name in ("gouk", "sharma") for path in Path(experiment.__file__).parent.glob(f"{name}_*.py")
)
EXPECTED = {
    "gouk_figure1": "gap",
    "gouk_figure2": "linf norm of layer",
    "gouk_figure3": "validation accuracy in epoch",
    "gouk_table1": "90.16",
    "gouk_table2": "90.82",
    "gouk_table3": "97.72",
    "gouk_table4": "76.51",
    "sharma_deep": "(e) Jacobian",
    "sharma_shallow": "Mean over adult",
}
ONE_COLUMN = {
    "gouk_figure3": "Plain",
    "gouk_table1": "VGG19",
    "gouk_table2": "2K",
    "gouk_table4": "WRN-16-4",
    "sharma_shallow": "adult",
}


@pytest.fixture
def small_networks_and_images(monkeypatch):
    for model in (VGG19, SVHNNet):
        monkeypatch.setattr(model, "groups", ((4,), (4,)))
        monkeypatch.setattr(model, "dense", (8,))
    monkeypatch.setattr(Results, "write", lambda self: None)  # drawing the report has its own tests
    images = np.random.default_rng(0).integers(256, size=(20, 5, 5, 3), dtype=np.uint8)
    np.savez("made-up.npz", x=images, y=np.arange(20) % 2)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.usefixtures("small_networks_and_images")
@pytest.mark.parametrize("name", MODULES)
def test_each_experiment_runs_and_prints_the_paper_beside_its_result(name, monkeypatch, capsys):
    column = ["--only", ONE_COLUMN[name]] if name in ONE_COLUMN else []
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--source", "made-up.npz", "--workers", "1", *column])

    runpy.run_module(f"benchmarks.{name}", run_name="__main__")

    printed = capsys.readouterr().out
    assert EXPECTED[name] in printed
    assert "paper" in printed.lower()
    (folder,) = Path("runs/benchmarks").iterdir()
    results = Results(folder)
    assert set(results.runs["status"]) == {"finished"}
    assert (results.scores, results.model) == (["accuracy"], None)


@pytest.mark.usefixtures("small_networks_and_images")
def test_a_large_networks_first_steps_keep_the_published_bounds(monkeypatch):
    arguments = ["--reduced", "--source", "made-up.npz", "--workers", "1", "--record", "."]
    monkeypatch.setattr(sys, "argv", ["gouk_table1", *arguments])
    experiment.main(gouk_table1.__file__, None, gouk_table1.STUDIES, gouk_table1.REDUCED)
    runs = pd.read_csv("gouk_table1-VGG19.csv", keep_default_na=False).set_index("method")
    assert set(runs["status"]) == {"finished"}
    assert runs["strength"]["Projection l-inf"] == "Conv* 48 / Linear 16"


@pytest.mark.parametrize("name", MODULES)
def test_each_study_names_a_data_set_and_has_a_folder_of_its_own(name):
    studies = importlib.import_module(f"benchmarks.{name}").STUDIES.values()
    assert {study.source for study in studies} <= set(NAMES)
    assert len({study.title for study in studies}) == len(studies)
