"""Gouk et al., Table 2: MLPs with two hidden layers of 2K, 4K or 8K units on Fashion-MNIST.

The paper gives no schedule, dropout rate or bounds. The schedule is that of the author's convolutional network for
this data set, and validation chooses the rest.
"""

from dataclasses import replace

from benchmarks.experiment import main
from benchmarks.gouk import ROWS
from lipreg.study import Method, Study, batch_norm, dropout, projection

PUBLISHED = {
    "2K": (0.9057, 0.9070, 0.9072, 0.9059, 0.9082),
    "4K": (0.9085, 0.9096, 0.9066, 0.9069, 0.9078),
    "8K": (0.9104, 0.9009, 0.9106, 0.9098, 0.9072),
}


def methods(*fractions: float) -> list[Method]:
    return [batch_norm(), dropout(0.2, 0.5), projection(1, fractions=fractions), projection("inf", fractions=fractions)]


STUDIES = {
    column: Study(
        "fashion_mnist",
        data_args={"batch_size": 100},
        model_args={"hidden": (width, width), "lr": 1e-4, "milestones": (20,)},
        methods=methods(0.25, 0.5, 0.75),
        epochs=30,
        seeds=1,
        title=f"Gouk Table 2: {column}",
        published=dict(zip(ROWS[:5], PUBLISHED[column], strict=True)),
    )
    for column, width in {"2K": 2048, "4K": 4096, "8K": 8192}.items()
}
REDUCED = {
    "2K": replace(
        STUDIES["2K"],
        data_args={"batch_size": 250, "val_split": 1 / 12},
        model_args={**STUDIES["2K"].model_args, "lr": 3e-4},
        trainer_args={"precision": "bf16-mixed"},
        methods=methods(0.5, 0.75),
        epochs=25,
        seeds=3,
    )
}

if __name__ == "__main__":
    main(__file__, __doc__, STUDIES, REDUCED)
