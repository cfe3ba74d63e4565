"""Keep the model that validation chose, and a YAML file that trains it again."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lipreg.files import write_whole
from lipreg.prediction import MODEL_FILE, save_model
from lipreg.prediction.stored import ARCHITECTURES
from lipreg.study.folder import CONFIG_FILE, Folder, Record
from lipreg.study.methods import CONSTRAINTS, constraint_args
from lipreg.study.network import OwnNetwork, own_network_args
from lipreg.study.plan import Trial
from lipreg.study.recipe import Recipe
from lipreg.study.tables import Tables, snapshot
from lipreg.study.training import Executor, Job


class StopAfter(Callback):
    """Ends a fit after this many epochs. A lower ``max_epochs`` would also shorten a cosine schedule."""

    def __init__(self, epochs: int) -> None:
        self.epochs = epochs

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop |= trainer.current_epoch + 1 >= self.epochs


def keep_winner(folder: Folder, recipe: Recipe, executor: Executor, data_args: Mapping[str, Any]) -> None:
    """Store the winner, and delete the weights that no further seeds or methods could make the winner.

    Args:
        executor: Trains the winner again if the folder lacks its weights, as one of format 1 does.
        data_args: All that `NoisyDataModule` needs to read the data again, with the ``source`` if it is a name or path.
    """
    if not (finalists := Tables(folder.path).finalists()):
        return
    trial, record = finalists[0]
    run, weights = trial.run, folder.weights(trial.weights_name)
    if not weights.exists():
        reference = folder.records()[run.reference.name].get("last") if run.reference else None
        ((_, again),) = executor([Job(run, trial.candidate.early_stopping, True, reference)])
        if again["status"] != "finished":
            rank_zero_warn(f"The winner could not be trained again for its weights: {again['error']}")
            return
        folder.save_weights(run.name, again["weights"])
    folder.delete_weights_except([finalist.weights_name for finalist, _ in finalists])
    data = recipe.clean_data(run.seed)
    with recipe.isolated():
        model = recipe.build(run, data)
    try:
        model.load_state_dict(safetensors.torch.load_file(weights))
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise ValueError(f"{weights} is damaged: delete it to train it again") from error
    save_model(folder.path / MODEL_FILE, model, data)
    choice = {"method": trial.method, "strength": trial.candidate.label, "noise": run.noise}
    folder.note_model(choice | {"run": run.name, "epoch": snapshot(trial, record)["epoch"]})
    write_whole(folder.path / CONFIG_FILE, _config(trial, record, recipe, data_args, model.schedule))


def _config(trial: Trial, record: Record, recipe: Recipe, data_args: Mapping[str, Any], schedule: str) -> str:
    """What ``lipreg fit --config`` takes to repeat a run."""
    run, callbacks = trial.run, []
    model_class, model_args = recipe.model, {**recipe.model_args, **run.model_args}
    if recipe.has_own_network:
        model_class, model_args = OwnNetwork, own_network_args(_import_name(recipe.model, ":"), model_args)
    if run.constraint:
        arguments = constraint_args(run.constraint) | ({"bound": record["bounds"]} if run.reference else {})
        callbacks = [{"class_path": f"lipreg.{CONSTRAINTS[run.constraint['kind']].__name__}", "init_args": arguments}]
    epochs = snapshot(trial, record)["epoch"]
    if schedule == "cosine" and epochs < recipe.epochs:
        callbacks.append({"class_path": "lipreg.study.StopAfter", "init_args": {"epochs": epochs}})
        epochs = recipe.epochs
    is_shipped = model_class in ARCHITECTURES.values()
    config = {
        "seed_everything": run.seed,
        "data": {**data_args, "noise": run.noise, "seed": run.seed},
        "model": {
            "class_path": model_class.__name__ if is_shipped else _import_name(model_class),
            "init_args": model_args,
        },
        "trainer": {
            "devices": 1,
            **recipe.trainer_args,
            "max_epochs": epochs,
            "callbacks": callbacks,
        },
    }
    notes = [f"Trains the study's model again: lipreg fit --config {CONFIG_FILE}"]
    if "source" not in data_args:
        notes.append("The study's data came from memory: save it, and add --data.source FILE.")
    if not _is_importable(recipe.model):
        notes.append("The study's network came from a script: move it into a module, and name that below.")
    plain = json.loads(json.dumps(config, default=str))  # lists for tuples, and text for paths
    return "".join(f"# {note}\n" for note in notes) + yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)


def _import_name(code: Any, separator: str = ".") -> str:
    return separator.join((code.__module__, code.__qualname__) if _is_importable(code) else ("my_module", "my_network"))


def _is_importable(code: Any) -> bool:
    return "<" not in getattr(code, "__qualname__", "<") and code.__module__ != "__main__"
