"""Sharma et al., Figure 2: WRN-28-10 on CIFAR-10, under seven methods and rising noise."""

from dataclasses import replace

from benchmarks.experiment import main
from benchmarks.sharma import methods, panels
from lipreg.study import Results, Study

PAPER = "spectral normalization is the most accurate, dropout is erratic, and the rest lose little to noise."

STUDIES = {
    "WRN-28-10": Study(
        "cifar10",
        data_args={"batch_size": 32, "val_split": "half_test", "augment": False},
        model="WideResNet",
        model_args={"depth": 28, "width": 10, "optimizer": "adam", "lr": 1e-3, "weight_decay": 0.0, "milestones": ()},
        methods=methods(l2=(1e-6,), weights=(1e-3,), rates=(0.5,)),
        noise=(0, 2, 4, 6, 8),
        epochs=50,
        seeds=1,
        title="Sharma deep",
    )
}
REDUCED = {
    "WRN-16-1": replace(
        STUDIES["WRN-28-10"],
        data_args={**STUDIES["WRN-28-10"].data_args, "max_train_rows": 5_000},
        model_args={**STUDIES["WRN-28-10"].model_args, "depth": 16, "width": 1},
        trainer_args={"precision": "bf16-mixed"},
        epochs=15,
    )
}


def show(results: Results) -> str:
    return f"{panels(results)}\n\nThe paper: {PAPER}"


if __name__ == "__main__":
    main(__file__, __doc__, STUDIES, REDUCED, show)
