"""What Gouk et al.'s image experiments share."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

from lipreg.study import Method, Results, Study, projection
from lipreg.study.folder import Record

Bounds = tuple[float, ...]

ROWS = (
    "None",
    "BatchNorm",
    "Dropout",
    "Projection l1",
    "Projection l-inf",
    "Dropout + Projection l1",
    "Dropout + Projection l-inf",
)


def projections(l1: Bounds, l_inf: Bounds) -> list[Method]:
    """Both norms, at the bounds for convolutions, dense layers and, if there is a third, BatchNorm.

    The paper gives no bounds: these come from the author's public code, ``henrygouk/keras-lipschitz-networks``.
    """
    return [projection(1, bounds=[_by_layer_type(l1)]), projection("inf", bounds=[_by_layer_type(l_inf)])]


def _by_layer_type(bounds: Bounds) -> Mapping[str, float]:
    return dict(zip(("Conv*", "Linear", "BatchNorm*"), bounds, strict=False))


def first_steps(study: Study, rows: int, epochs: int) -> Study:
    """The start of a large network's protocol, on a sample, to see whether the published bounds let it learn."""
    return replace(
        study,
        data_args={**study.data_args, "max_train_rows": rows, "max_eval_rows": 1_000},
        model_args={**study.model_args, "milestones": ()},
        trainer_args={"precision": "bf16-mixed"},
        methods=[method for method in study.methods if method.name != "BatchNorm"],
        epochs=epochs,
        published={},
    )


def chosen_records(results: Results) -> dict[str, Record]:
    """The record of the run that validation chose for each of the paper's methods."""
    trials = compress(results.trials, results.runs["selected"])
    return {trial.method: record for trial, record in trials if trial.method in ROWS}
