import json
import os
import re
import shlex
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from torch.nn.functional import cross_entropy

from lipreg import NoisyDataModule, layer_norms
from lipreg.cli import main
from lipreg.models import MLP
from lipreg.prediction import predict

CONFIGS = Path(__file__).parents[2] / "configs"
PROJECTION = str(CONFIGS / "digits-projection.yaml")


@pytest.fixture(autouse=True)
def environment_as_it_was():
    with patch.dict(os.environ):  # seeding leaves variables in it
        yield


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_each_example_trains_and_tests(config, capsys):
    np.savez("images.npz", x=np.random.default_rng(0).integers(256, size=(10, 32, 32, 3), dtype="u1"), y=[0, 1] * 5)
    offline = [] if config.stem.startswith("digits") else ["--data.source", "images.npz"]
    assert main(["fit", "--config", str(config), "--trainer.fast_dev_run", "1", *offline]) == 0
    assert "test/accuracy" in capsys.readouterr().out


def test_a_run_is_constrained_and_resumes_from_its_saved_config(capsys):
    tight = ["--trainer.callbacks+", "lipreg.LipschitzProjection", "--trainer.callbacks.bound", "0.5"]
    run = ["--data.source", "digits", "--model", "MLP", "--model.hidden", "[8]", "--trainer.max_epochs", "1"]
    assert main(["fit", *run, *tight, "--trainer.callbacks.p", "inf"]) == 0
    (checkpoint,) = Path("runs").rglob("*.ckpt")
    printed = capsys.readouterr().out.partition("Checkpoint: ")[2].splitlines()[0]
    assert checkpoint.samefile(printed)
    config = checkpoint.parents[1] / "config.yaml"
    assert main(["fit", "--config", str(config), "--trainer.max_epochs", "2", "--ckpt_path", str(checkpoint)]) == 0
    (resumed,) = Path("runs").rglob("epoch=1-step=18.ckpt")
    assert max(layer_norms(MLP.load_from_checkpoint(resumed), "inf").values()) == pytest.approx(0.5, rel=1e-4)


def test_the_test_score_is_that_of_the_checkpoint_that_was_kept(capsys):
    worst = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val/loss", "mode": "max"}}
    options = ["--trainer.max_epochs", "2", "--trainer.callbacks+", json.dumps(worst)]
    assert main(["fit", "--config", PROJECTION, "--model.hidden", "[8]", *options]) == 0
    (checkpoint,) = Path("runs").rglob("epoch=0-*.ckpt")
    data = NoisyDataModule("digits")
    data.setup()
    x, y = data.test[:]
    loss = cross_entropy(MLP.load_from_checkpoint(checkpoint)(x), y).item()
    assert float(re.search(r"test/loss\D+([\d.]+)", capsys.readouterr().out)[1]) == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_predicts_without_the_training_file(weights_only):
    table = pd.DataFrame({"size": np.arange(50.0), "city": ["a", "b"] * 25, "price": 1000.5 + np.arange(50)})
    table.to_csv("houses.csv", index=False)
    keeper = {"class_path": "ModelCheckpoint", "init_args": {"save_weights_only": weights_only}}
    run = ["--data.source", "houses.csv", "--data.target", "price", "--data.seed", "5", "--model", "MLP"]
    assert main(["fit", *run, "--trainer.max_epochs", "1", "--trainer.callbacks+", json.dumps(keeper)]) == 0
    Path("houses.csv").unlink()
    (checkpoint,) = Path("runs").rglob("*.ckpt")
    data, model = NoisyDataModule(table, target="price", seed=5), MLP.load_from_checkpoint(checkpoint)
    assert predict(checkpoint, table)["prediction"].tolist() == pytest.approx(data.decode(model(data.transform(table))))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("--config missing.yaml", "missing.yaml"),
        ("--config broken.yaml", "line 1"),
        ("--config GOOD --data.source digts", "digits"),
        ("--config GOOD --data.nose 1", "nose"),
        ("--config GOOD --model.lr -1", "lr"),
        ("--config GOOD --trainer.accumulate_grad_batches many", "many"),
        ("--config GOOD --trainer.max_epochs -5", "max_epochs"),
        ("--config GOOD --ckpt_path missing.ckpt", "missing.ckpt"),
        ("--config GOOD --ckpt_path broken.yaml", "broken.yaml"),
    ],
)
def test_a_mistake_ends_in_one_line(arguments, message, capsys):
    Path("broken.yaml").write_text("data: [digits\n")
    assert main(["fit", *(PROJECTION if word == "GOOD" else word for word in shlex.split(arguments))]) == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("lipreg: error: ")
    assert message in line
