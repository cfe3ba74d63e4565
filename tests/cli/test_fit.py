import json
import os
import re
import shlex
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.cli import LightningCLI
from torch.nn.functional import cross_entropy

import lipreg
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


@pytest.mark.parametrize(("options", "radii"), [([], [0.3, 0.6, 0.9]), (["--certify", "[0.05, 0.25]"], [0.05, 0.25])])
def test_a_model_trained_for_a_radius_ends_with_its_certified_accuracy(options, radii, capsys):
    linear = ["--model", "MLP", "--model.hidden", "[]", "--model.radius", "0.9", "--model.lr", "0.05"]
    assert main(["fit", "--data.source", "digits", *linear, "--trainer.max_epochs", "2", *options]) == 0
    (checkpoint,) = Path("runs").rglob("*.ckpt")
    model, data = MLP.load_from_checkpoint(checkpoint).requires_grad_(False), NoisyDataModule("digits")
    data.setup()
    x, y = data.test[:]
    weight, logits = model.network[-1].weight, model(x)
    distances = (logits.gather(1, y[:, None]) - logits) / (weight[y, None] - weight).norm(dim=2)
    nearest = distances.nan_to_num(np.inf).amin(1)
    expected = [f"Certified test accuracy at l2 radius {r}: {(nearest > r).double().mean():.2%}" for r in radii]
    assert capsys.readouterr().out.splitlines()[-len(radii) :] == expected
    assert 0 < (nearest > radii[-1]).sum() < (nearest > radii[0]).sum()


EXPORTS = {name: getattr(lipreg, name) for name in lipreg.__all__}
CALLBACKS = [name for name, kind in EXPORTS.items() if isinstance(kind, type) and issubclass(kind, Callback)]
SETTINGS = {
    "ComplexityMonitor": {"every_n_epochs": 2},
    "LipschitzProjection": {"bound": {"*.1": 0.5, "*": 2.0}, "p": "inf"},
    "Penalty": {"l2": 0.01, "jacobian": 0.1},
    "SpectralNormalization": {"scale": 2.0},
}


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter", "ignore:(?s).*deprecat")
@pytest.mark.parametrize("name", CALLBACKS)
def test_a_stock_lightning_cli_trains_as_python_does_with_each_callback(name):
    data, model = {"source": "digits"}, {"input_shape": [64], "num_classes": 10, "hidden": [8]}
    trainer = {"max_steps": 3, "enable_checkpointing": False, "enable_progress_bar": False}
    callback = {"class_path": f"lipreg.{name}", "init_args": SETTINGS[name]}
    config = {"seed_everything": 0, "data": data, "model": model, "trainer": trainer | {"callbacks": [callback]}}
    Path("run.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    cli = LightningCLI(MLP, NoisyDataModule, args=["fit", "--config", "run.yaml"])
    saved = yaml.safe_load(Path(cli.trainer.log_dir, "config.yaml").read_text())
    assert saved["trainer"]["callbacks"][0]["init_args"].items() >= SETTINGS[name].items()
    assert any(type(found) is EXPORTS[name] for found in cli.trainer.callbacks)

    seed_everything(0)
    expected = MLP(**model)
    Trainer(**trainer, callbacks=[EXPORTS[name](**SETTINGS[name])]).fit(expected, NoisyDataModule(**data))
    torch.testing.assert_close(cli.model.state_dict(), expected.state_dict(), rtol=0, atol=0)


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
        ("--config GOOD --certify -1", "certify must be a positive number"),
        ("--config GOOD --certify 1 --data.task regression", "certify needs a target with classes"),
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
