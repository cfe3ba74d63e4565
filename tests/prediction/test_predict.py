import csv
import json
import os
import shutil
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from torch import nn

from lipreg import NoisyDataModule, models
from lipreg.models import MLP, Classifier
from lipreg.prediction import CHECKPOINT_KEY, MODEL_FILE, predict, save_model, write_predictions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TESTS = Path(__file__).parents[1]


@pytest.fixture
def people():
    generator = np.random.default_rng(0)
    columns = {"Age": generator.normal(40, 10, 60).round(1), "city": ["Oslo", "Nice", "Bern"] * 20}
    return pd.DataFrame({**columns, "y": ["no", "yes"] * 30}, index=[*range(100, 130)] * 2)


def stored(source, build=lambda shape, classes: MLP(shape, classes, hidden=(8,)), **options):
    """Store an untrained model in the folder "study", and return it with its data."""
    data = NoisyDataModule(source, **({"target": "y"} if isinstance(source, pd.DataFrame) else {}), **options)
    data.setup()
    model = build(data.input_shape, data.num_classes)
    model(data.train[:][0])  # BatchNorm's statistics leave their defaults
    save_model(Path("study", MODEL_FILE), model, data)
    return model.eval().requires_grad_(False), data


def edit_description(change):
    path = Path("study", MODEL_FILE)
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()[CHECKPOINT_KEY])
    change(description)
    weights = {name: value.clone() for name, value in load_file(path).items()}
    save_file(weights, path, {CHECKPOINT_KEY: json.dumps(description)})


def test_classes_come_with_the_probabilities_that_the_model_was_trained_on(people):
    build = lambda shape, classes: MLP(shape, classes, (8,), 0.5, batch_norm=True, temperature=0.25)  # noqa: E731
    model, data = stored(people, build, seed=3)
    state = torch.get_rng_state()
    result = predict("study", people.iloc[:, ::-1].rename(columns=str.upper))
    assert torch.equal(state, torch.get_rng_state())
    assert list(result) == ["prediction", "probability_no", "probability_yes"]
    assert result.index.equals(people.index)
    logits = model(data.transform(people))
    np.testing.assert_allclose(result.iloc[:, 1:], (4 * logits).softmax(1), rtol=1e-5)
    assert result["prediction"].tolist() == [["no", "yes"][index] for index in logits.argmax(1)]


def test_a_continuous_target_comes_in_its_own_units(people):
    table = people.assign(y=1000 * people["Age"] + 0.5)[["Age", "y"]]

    def identity(shape, classes):
        model = MLP(shape, classes, hidden=())
        nn.init.ones_(model.network[-1].weight), nn.init.zeros_(model.network[-1].bias)
        return model

    stored(table, identity)
    result = predict("study", pd.DataFrame({"age": [20, 71.5]}))
    assert result.to_dict("list") == {"prediction": pytest.approx([20_000.5, 71_500.5])}


@pytest.mark.parametrize("name", ["PlainCNN", "ShallowConvNet", "WideResNet"])
def test_images_are_predicted_from_an_array_or_an_archive(name):
    images = np.random.default_rng(0).integers(256, size=(10, 8, 8, 3), dtype=np.uint8)
    model, _ = stored((images, np.arange(10) % 2), getattr(models, name))
    expected = model(torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1).softmax(1)
    np.savez("new.npz", X=images)
    for rows in (images, "new.npz"):
        np.testing.assert_allclose(predict("study", rows).iloc[:, 1:], expected, atol=1e-5)
    with pytest.raises(ValueError, match="whole numbers from 0 to 255"):
        predict("study", images.transpose(0, 3, 1, 2) / 255)


def test_new_digits_are_given_as_their_publisher_gives_them():
    model, _ = stored("digits")
    x = load_digits().data[:5]
    expected = model(torch.tensor(x / 8 - 1).float()).softmax(1)
    np.testing.assert_allclose(predict("study", x).iloc[:, 1:], expected, atol=1e-6)


class Own(nn.Module):
    """Tied weights, a buffer outside the state dict, attention, and shapes that depend on the batch."""

    def __init__(self, shape, classes):
        super().__init__()
        self.first, self.head = nn.Sequential(nn.Linear(shape[0], 8), nn.BatchNorm1d(8)), nn.Linear(8, classes)
        self.attention = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.attention.linear2.weight = self.attention.linear1.weight
        self.register_buffer("shift", torch.arange(8.0), persistent=False)

    def forward(self, x):
        hidden = self.attention(self.first(x).view(len(x), 2, 4)).flatten(1)
        return self.head(nn.functional.silu(hidden.sort(1).values + self.shift).to(x.dtype))


def test_a_users_network_predicts_with_neither_its_code_nor_the_data(people, monkeypatch):
    model, data = stored(people, lambda shape, classes: Classifier(Own(shape, classes)))
    people.to_csv("new.csv", index=False)
    expected = model(data.transform(people)).softmax(1)
    monkeypatch.setattr(nn.Module, "__init__", None)  # the stored examples show that another process can do the same
    monkeypatch.delattr(Own, "forward")
    write_predictions("study", "new.csv", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[:, 1:], expected, atol=1e-5)

    edit_description(lambda description: description["graph"]["steps"][0].update(operator="from_file.default"))
    with pytest.raises(ValueError, match=r"from_file\.default is not one of torch's core operators"):
        predict("study", people)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.isfinite().all() else x


def test_a_network_that_cannot_be_traced_is_given_again(people):
    with pytest.warns(UserWarning, match="Only the network's weights are stored"):
        model, data = stored(people, lambda shape, classes: Classifier(Branching(shape[0], classes)))
    with pytest.raises(ValueError, match="network="):
        predict("study", people)
    result = predict("study", people, network=lambda shape, classes: Branching(shape[0], classes))
    np.testing.assert_allclose(result.iloc[:, 1:], model(data.transform(people)).softmax(1), atol=1e-6)
    with pytest.raises(ValueError, match="does not fit the network"):
        predict("study", people, network=lambda shape, classes: Branching(1, classes))


def test_text_stays_text_and_kept_columns_stay_as_written(people):
    stored(people.assign(y=["=1+1", "@home"] * 30))
    Path("new.csv").write_text('ID,city,age,=note\n007,Oslo,30,-2+3\n08,Nice,40,"a\rb"\n')
    write_predictions("study", "new.csv", "out/new.csv", keep=["id", "=note", "CITY"])
    with Path("out/new.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "'=note", "city", "prediction", "probability_=1+1", "probability_@home"]
    assert [row[0] for row in rows] == ["007", "08"]
    assert rows[0][1] == "'-2+3"
    assert {row[3] for row in rows} <= {"'=1+1", "'@home"}


def test_a_full_disk_leaves_the_earlier_predictions(people, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    stored(people)
    people.to_csv("new.csv", index=False)
    Path("out.csv").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: .*out\.csv"):
        write_predictions("study", "new.csv", "out.csv")
    assert Path("out.csv").read_text() == "earlier"
    assert {path.name for path in Path().iterdir()} == {"study", "new.csv", "out.csv"}


@pytest.mark.parametrize(
    ("rows", "out", "message"),
    [
        ("age,town\n1,Oslo\n", "out.csv", "lack.*'city'"),
        ("age,city\n1,Oslo\nold,Nice\n", "out.csv", "Column 'Age', row 3: 'old' cannot be read"),
        ("age,city\n1,Oslo\n", "new.csv", "holds the new rows"),
        ("age,city\n1,Oslo\n", "out.xlsx", r"must end in \.csv"),
    ],
)
def test_a_mistake_in_the_new_rows_is_named_and_writes_nothing(people, rows, out, message):
    stored(people)
    Path("new.csv").write_text(rows)
    with pytest.raises(ValueError, match=message):
        write_predictions("study", "new.csv", out)
    assert Path("new.csv").read_text() == rows
    assert {path.name for path in Path().iterdir()} == {"study", "new.csv"}


def test_rows_in_the_wrong_form_are_refused(people):
    stored(people)
    with pytest.raises(ValueError, match=r"must be a DataFrame or a file ending in \.csv"):
        predict("study", "new.xls")
    stored("digits")
    people.to_csv("new.csv")
    with pytest.raises(ValueError, match=r"new\.csv is not an \.npz archive"):
        predict("study", "new.csv")


@pytest.mark.parametrize("file", ["graph.safetensors", "architecture.ckpt"])
def test_a_stored_example_of_format_1_predicts_as_it_did(file):
    folder = TESTS / "prediction" / "format_1"
    expected = pd.read_csv((folder / file).with_suffix(".csv"))
    pd.testing.assert_frame_equal(predict(folder / file, folder / "rows.csv"), expected, check_dtype=False, rtol=1e-4)


class LeavesATrace:
    def __reduce__(self):
        return Path.touch, (Path("trace"),)


def test_a_file_that_is_no_model_is_named_and_runs_no_code(people):
    def refused(path, message):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            predict(path, people)

    refused("absent", "absent is neither a study's folder nor a checkpoint")
    refused(shutil.copytree(TESTS / "study" / "format_1", "old"), "old holds no model: a study of format 1")
    torch.save({"state_dict": {}}, "plain.ckpt")
    refused("plain.ckpt", "plain.ckpt holds no preprocessing")
    torch.save({CHECKPOINT_KEY: LeavesATrace()}, "code.ckpt")
    refused("code.ckpt", "code.ckpt is damaged or too large, or is no model")
    assert not Path("trace").exists()
    stored(people)
    edit_description(lambda description: description.update(architecture="pathlib.Path"))
    refused("study", "model.safetensors is damaged or too large: KeyError: 'pathlib.Path'")
    edit_description(lambda description: description.update(format=2))
    refused("study", "format 2, but this version of lipreg reads format 1")
    os.truncate(Path("study", MODEL_FILE), 500)
    refused("study", "model.safetensors is damaged")


def step(name, operator, *args, **kwargs):
    return {"name": name, "operator": operator, "args": list(args), "kwargs": kwargs}


ONE = step("one", "full.default", [1], 1.0)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([step("a", "full.default", [2**40], 1.0)], "quarter of the memory"),
        ([step("a", "full.default", [2**40], 1.0, device="cpu")], "quarter of the memory"),
        ([ONE, step("a", "expand.default", {"value": "one"}, [2**40])], "quarter of the memory"),
        ([step("a", "add.Tensor", 1.0, 1.0)], "damaged"),
        ([ONE, step("a", "mm.default", {"value": "one"}, {"value": "one"})], "damaged"),
        ([ONE, step("a", "resize_.default", {"value": "one"}, [9])], "may use"),
        ([step("a", "add.out")], "may use"),
        ([step("a", "max_pool2d_with_indices_backward.default")], "may use"),
    ],
)
def test_a_stored_graph_is_checked_before_it_gets_any_memory(steps, message):
    folder = TESTS / "prediction" / "format_1"
    Path("study").mkdir()
    shutil.copy(folder / "graph.safetensors", Path("study", MODEL_FILE))
    edit_description(lambda description: description["graph"]["steps"].extend(steps))
    with pytest.raises(ValueError, match=message):
        predict("study", folder / "rows.csv")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda description: description["arguments"].update(hidden=[2**40]), "size mismatch"),
        (lambda description: description["arguments"].update(hidden=[1] * 10**4), "more layers than"),
        (lambda description: description["preprocessing"]["encoder"].update(decimal="]|(a+)+["), "decimal must be"),
        (lambda description: description.update(temperature=-1), "temperature must be"),
    ],
)
def test_a_description_that_does_not_fit_its_weights_is_refused(people, change, message):
    stored(people)
    edit_description(change)
    with pytest.raises(ValueError, match=message):
        predict("study", people)


def test_a_small_checkpoint_cannot_grow_past_the_memory(people, monkeypatch):
    checkpoint = torch.load(TESTS / "prediction" / "format_1" / "architecture.ckpt", weights_only=True)
    torch.save(checkpoint | {"state_dict": {"weight": torch.zeros(1).expand(2**40)}}, "expanded.ckpt")
    torch.save(checkpoint | {"padding": torch.zeros(2**19)}, "padded.ckpt")
    with ZipFile("padded.ckpt") as padded, ZipFile("zipped.ckpt", "w", ZIP_DEFLATED) as zipped:
        for name in padded.namelist():
            zipped.writestr(name, padded.read(name))
    monkeypatch.setattr("lipreg.data.memory.total_memory", lambda: 2**22)
    for name in ("expanded.ckpt", "zipped.ckpt"):
        with pytest.raises(ValueError, match=f"{name} is damaged or too large"):
            predict(name, people)


def test_a_network_is_stored_under_any_precision_setting(people, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    model, data = stored(people, lambda shape, classes: nn.Linear(shape[0], classes))
    np.testing.assert_allclose(
        predict("study", people).iloc[:, 1:], model(data.transform(people)).softmax(1), atol=1e-6
    )
