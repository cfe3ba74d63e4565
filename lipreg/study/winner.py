"""Keep the model that validation chose, and a YAML file that trains it again."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import yaml

from lipreg.files import write_whole
from lipreg.prediction import MODEL_FILE, save_model
from lipreg.study.folder import CONFIG_FILE, Folder, Record
from lipreg.study.methods import CONSTRAINTS, constraint_args
from lipreg.study.network import OwnNetwork, own_network_args
from lipreg.study.plan import Trial
from lipreg.study.recipe import ARCHITECTURES, Recipe
from lipreg.study.tables import Tables, snapshot

KEPT_SEED = 0  # seeds differ in their validation rows, so the best of them would only be the one with the easiest


def keep_winner(folder: Folder, recipe: Recipe, data_args: Mapping[str, Any]) -> None:
    """Store the winner, and delete the weights that no further seeds or methods could make the winner.

    Args:
        data_args: All that `NoisyDataModule` needs to read the data again, with the ``source`` if it is a name or path.
    """
    tables = Tables(folder.path)
    chosen = tables.runs.query("selected and seed == @KEPT_SEED")
    folder.delete_weights_except([tables.trials[row][0].weights_name for row in chosen.index])
    best = tables.summary().merge(chosen.reset_index()[["noise", "method", "index"]])
    if best.empty:
        return
    trial, record = tables.trials[best.sort_values(["seeds", "rank"], ascending=[False, True])["index"].iloc[0]]
    if not (weights := folder.weights(trial.weights_name)).exists():
        return
    run = trial.run
    data = recipe.data.variant(noise=0.0, seed=run.seed)
    with recipe.isolated():
        model = recipe.build(run, data)
    try:
        model.load_state_dict(safetensors.torch.load_file(weights))
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise ValueError(f"{weights} is damaged: delete it and records/{run.name}.json to train it again") from error
    save_model(folder.path / MODEL_FILE, model, data)
    choice = {"method": trial.method, "strength": trial.candidate.label, "noise": run.noise}
    folder.note_model(choice | {"run": run.name, "epoch": snapshot(trial, record)["epoch"]})
    write_whole(folder.path / CONFIG_FILE, _config(trial, record, recipe, data_args))


def _config(trial: Trial, record: Record, recipe: Recipe, data_args: Mapping[str, Any]) -> str:
    """What ``lipreg fit --config`` takes to repeat a run."""
    run, callbacks = trial.run, []
    model_class, model_args = recipe.model, {**recipe.model_args, **run.model_args}
    if recipe.has_own_network:
        model_class, model_args = OwnNetwork, own_network_args(_import_name(recipe.model, ":"), model_args)
    if run.constraint:
        arguments = constraint_args(run.constraint) | ({"bound": record["bounds"]} if run.reference else {})
        callbacks = [{"class_path": f"lipreg.{CONSTRAINTS[run.constraint['kind']].__name__}", "init_args": arguments}]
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
            "max_epochs": snapshot(trial, record)["epoch"],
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
