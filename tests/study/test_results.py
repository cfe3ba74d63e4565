"""These read ``format_1`` and ``format_2``, folders as lipreg wrote them. A new format adds one, and edits none."""

import json
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from sklearn.datasets import make_classification
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams import metadata

from lipreg.prediction import predict
from lipreg.study import Results, Study, dropout, projection
from lipreg.study.events import write_dashboard
from lipreg.study.folder import Folder
from lipreg.study.scores import FURTHER_SCORES
from lipreg.study.training import failure


@pytest.fixture
def stored():
    return Path(shutil.copytree(Path(__file__).with_name("format_1"), "stored"))


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def finished(metrics):
    snapshot = {"epoch": 1, "metrics": metrics, "norms": {"l1": {}, "l2": {}, "linf": {}}}
    return {"status": "finished", "bounds": {}, "batch_norms": [], "history": {}, "last": snapshot, "best": snapshot}


def test_the_first_format_is_read_and_reported(stored):
    results = Results(stored)
    assert results.runs["method"].unique().tolist() == ["None", "Early stopping", "Projection l-inf"]
    assert results.runs["status"].tolist() == ["finished"] * 4
    results.write()
    pd.testing.assert_series_equal(pd.read_csv(stored / "runs.csv")["test_accuracy"], results.runs["test_accuracy"])
    figures = {file.name: file.read_bytes() for file in stored.glob("figures/*")}
    assert figures.keys() == {"complexity.pdf", "strengths.pdf", "norms.pdf", "curves.pdf"}
    assert all(pdf.startswith(b"%PDF") and b"Type3" not in pdf for pdf in figures.values())


def test_the_first_format_says_that_it_holds_no_model(stored):
    assert "holds no model: it has format 1" in str(Results(stored))
    with pytest.raises((ValueError, OSError), match="no model"):
        predict(stored, [[0.0] * 6])


@pytest.mark.usefixtures("no_page")
def test_the_first_format_is_extended_with_its_runs_and_scores(stored):
    before = Results(stored).runs
    source = make_classification(200, 6, random_state=0)
    study = Study(source, methods=[], model_args={"hidden": (8,)}, epochs=2, seeds=2)
    for _ in range(2):
        results = study.run(stored, workers=1)
    assert (results.manifest["format"], results.scores, len(results.runs)) == (2, ["accuracy"], 8)
    pd.testing.assert_frame_equal(results.runs.query("seed == 0").reset_index(drop=True), before)
    assert len(predict(stored, source[0])) == 200


def test_the_second_format_gives_its_gains_and_its_predictions():
    results = Results(Path(__file__).with_name("format_2"))
    assert results.runs["status"].tolist() == ["finished"] * 6
    assert results.gains["metric"].tolist() == [f"test_{name}" for name in ("accuracy", *FURTHER_SCORES["accuracy"])]
    assert results.gains["low"].notna().all()
    rows = pd.DataFrame({"city": ["Graz", "Lyon"], "size": [2.0, -2.0]})
    assert predict(results.path, rows)["prediction"].tolist() == ["big", "small"]


def test_a_later_format_is_refused(stored):
    edit(stored / "study.json", lambda manifest: manifest.update(format=3))
    with pytest.raises(ValueError, match=r"has format 3, .* reads formats 1 to 2"):
        Results(stored)


@pytest.mark.parametrize(
    "content", ["{", "[]", "{}", "null", '{"status": "finished"}', '{"status": 1}', "[" * 10**5], ids=len
)
@pytest.mark.parametrize("name", ["records/a10e27d538-seed0.json", "study.json"])
def test_a_damaged_file_is_named(stored, name, content):
    (stored / name).write_text(content)
    with pytest.raises(ValueError, match=f"{Path(name).name} is damaged"):
        Results(stored)


@pytest.mark.parametrize(
    "change",
    [
        lambda settings: settings.update(seeds=10**12),
        lambda settings: settings.update(seeds=10**12, noise=[]),
        lambda settings: settings.update(select="luck"),
        lambda settings: settings["methods"][0]["candidates"][0].update(more=1),
    ],
)
def test_settings_that_no_study_has_are_named(change):
    folder = shutil.copytree(Path(__file__).with_name("format_2"), Path("stored"))
    edit(folder / "study.json", lambda manifest: change(manifest["settings"]))
    with pytest.raises(ValueError, match=r"study\.json is damaged"):
        Results(folder)


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
@pytest.mark.usefixtures("no_page")
def test_a_folder_from_elsewhere_cannot_redirect_writing_or_block_reading(stored):
    Path("mine.txt").write_text("mine")
    (stored / "runs.csv").symlink_to(Path("mine.txt").absolute())
    Results(stored).write()
    assert Path("mine.txt").read_text() == "mine"
    os.mkfifo(stored / "records/pipe.json")
    with pytest.raises(ValueError, match=r"pipe\.json is damaged"):
        Results(stored)


def test_a_record_with_any_part_missing_or_replaced_is_named(stored):
    file = stored / "records/a10e27d538-seed0.json"
    whole = file.read_text()
    for key in ("status", "bounds", "batch_norms", "history", "last"):
        for change in (lambda record: record.pop(key), lambda record: record.update({key: {"epoch": "1"}})):  # noqa: B023
            file.write_text(whole)
            edit(file, change)
            with pytest.raises(ValueError, match=f"{file.name} is damaged"):
                Results(stored)


def test_a_full_disk_destroys_no_file(stored, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr("lipreg.study.report.page.captioned_figures", lambda results: [])
    Results(stored).write()
    before = {file: file.read_bytes() for file in stored.rglob("*") if file.is_file()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for name in ("runs.csv", "report.html"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[stored / name]) - 1, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                Results(stored).write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert {file: file.read_bytes() for file in stored.rglob("*") if file.is_file()} == before


def test_a_study_with_no_result_yet_is_reported(stored):
    shutil.rmtree(stored / "records")
    Results(stored).write()
    assert "3 pending" in (stored / "report.html").read_text()


def test_each_seed_chooses_on_validation_whatever_the_test_says(stored):
    edit(stored / "study.json", lambda manifest: manifest["settings"].update(seeds=2))
    scores = {  # validation accuracy and loss, test accuracy
        ("0.5x", 0): (0.8, 0.9, 0.10),
        ("0.75x", 0): (0.7, 0.1, 0.99),
        ("0.5x", 1): (0.6, 0.5, 0.99),
        ("0.75x", 1): (0.6, 0.4, 0.30),
    }
    for trial, _ in Results(stored).trials:
        if values := scores.get((trial.candidate.label, trial.run.seed)):
            metrics = dict(zip(("val_accuracy", "val_loss", "test_accuracy"), values, strict=True))
            Folder(stored).save(trial.run.name, finished(metrics))
    row = Results(stored).summary().iloc[-1]
    assert (row["strength"], row["seeds"]) == ("0.5x (1), 0.75x (1)", 2)
    assert (row["val"], row["test"], row["test_std"]) == pytest.approx((0.7, 0.2, 0.02**0.5))


def test_a_method_that_lost_a_seed_cannot_win_on_the_other(stored):
    edit(stored / "study.json", lambda manifest: manifest["settings"].update(seeds=2))
    for trial, _ in Results(stored).trials:
        accuracy = 0.8 if trial.run.constraint else (0.9, 0.5)[trial.run.seed]
        record = finished({"val_accuracy": accuracy, "val_loss": 1.0})
        Folder(stored).save(trial.run.name, failure("", "diverged") if accuracy == 0.8 and trial.run.seed else record)
    assert Results(stored).table()["Method"].tolist() == ["None *", "Early stopping *", "Projection l-inf"]


def test_the_published_figure_stands_beside_ours(stored):
    assert next(line for line in str(Results(stored)).splitlines() if "None" in line).endswith("  90.57")


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_and_the_page_stands_alone(tiny, monkeypatch):
    monkeypatch.setattr(
        "matplotlib.layout_engine.ConstrainedLayoutEngine.execute", lambda *_: None
    )  # slow, and no text
    x, y = tiny().source
    table = pd.DataFrame(x[:, :2], columns=["=1+1", "<b>"]).assign(**{"<script>": [("<i>", "&amp;")[i] for i in y]})
    names = ["=1+1", r"../<script>$\oops$"]
    methods = [dropout(0.1 * i, 0.5).named(name) for i, name in enumerate(names, 1)]
    study = tiny(source=table, data_args={"target": "<script>"}, methods=methods, noise=[0, 1], seeds=2, epochs=1)
    study.run("<i>out", workers=1)

    page = Page(Path("<i>out/report.html"))
    assert not page.tags & {"script", "b", "i", "link"}
    assert all(text in page.text for text in ["data: <script>", "<b>", "<i>", "&amp;", *names])
    assert len(page.addresses) == 5
    assert all(address.startswith("data:image/svg+xml") for address in page.addresses)
    assert set(pd.read_csv("<i>out/runs.csv")["method"]) == {"No regularizer", "Early stopping", "'=1+1", names[1]}
    assert set(pd.read_csv("<i>out/gains.csv")["method"]) == {"'=1+1", names[1]}
    assert "lipreg predict '<i>out' new_rows.csv" in page.text
    assert "lipreg fit --config '<i>out/model.yaml'" in page.text
    assert len(list(Path("<i>out/tensorboard").iterdir())) == 6


@pytest.mark.usefixtures("no_page")
def test_tensorboard_has_the_curves_and_the_hparams(tiny):
    results = tiny(methods=[dropout(0.3)], seeds=1).run(workers=1)
    (folder,) = results.path.glob("tensorboard/dropout*/*")
    events, row = EventAccumulator(str(folder)).Reload(), results.runs.iloc[-1]
    assert [point.step for point in events.Scalars("val/accuracy")] == [1, 2, 3, 4]
    assert events.Scalars("complexity/l2")[-1].value == pytest.approx(row["l2"])
    assert events.Scalars("result/test_accuracy")[0].value == pytest.approx(row["test_accuracy"])
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (hparams["method"].string_value, hparams["noise"].number_value) == ("Dropout", 1.0)


@pytest.mark.usefixtures("no_page")
def test_the_dashboard_has_a_mean_line_for_each_method_and_data_in_every_chart(tiny):
    results = tiny(methods=[projection("inf", fractions=[0.01, 1.0])]).run(workers=1)
    write_dashboard(results)
    folders = sorted((results.path / "dashboard").iterdir())
    assert [folder.name for folder in folders] == ["01-none", "02-early-stopping", "03-projection-l-inf-chosen-1x"]
    for folder in folders:
        events = EventAccumulator(str(folder)).Reload()
        layout = layout_pb2.Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
        charts = [chart.multiline.tag for category in layout.category for chart in category.chart]
        assert charts
        for patterns in charts:
            tags = [tag for tag in events.Tags()["scalars"] if any(re.match(pattern, tag) for pattern in patterns)]
            assert tags
            assert not any(tag.startswith("result/") for tag in tags)
    chosen = results.runs.query("method == 'Projection l-inf' and selected")
    assert events.Scalars("val/accuracy")[-1].value == pytest.approx(chosen["val_accuracy"].mean())
