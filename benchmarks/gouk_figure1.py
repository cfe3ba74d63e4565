"""Gouk et al., Figure 1: training and test accuracy of the plain network on CIFAR-10, against the bound."""

from dataclasses import replace

from benchmarks.experiment import main
from lipreg.study import Method, Results, Study, projection

PAPER = "a small bound gives a small gap and poor accuracy; a large one tends to the unregularized network."


def methods(*bounds: float) -> list[Method]:
    return [projection("inf", bounds=bounds), projection(1, bounds=bounds)]


def show(results: Results) -> str:
    runs = results.runs.query("method != 'Early stopping'")
    table = 100 * runs.groupby(["method", "strength"], sort=False)[["train_accuracy", "test_accuracy"]].mean()
    table["gap"] = table["train_accuracy"] - table["test_accuracy"]
    return f"{results}\n\n{table.round(1).to_string()}\n\nThe paper: {PAPER}"


STUDIES = {
    "Plain": Study(
        "cifar10",
        data_args={"batch_size": 100, "augment": True},
        model="PlainCNN",
        methods=methods(2, 4, 8, 16, 32, 64, 128, 256),
        epochs=140,
        seeds=1,
        title="Gouk Figure 1",
    )
}
REDUCED = {
    "Plain": replace(
        STUDIES["Plain"],
        data_args={
            "batch_size": 50,
            "augment": False,
            "max_train_rows": 2_000,
            "max_eval_rows": 1_000,
            "val_split": 0.05,
        },
        model_args={"lr": 5e-4, "milestones": (8,)},
        trainer_args={"precision": "bf16-mixed"},
        methods=methods(3, 12, 48, 192),
        epochs=10,
    )
}

if __name__ == "__main__":
    main(__file__, __doc__, STUDIES, REDUCED, show)
