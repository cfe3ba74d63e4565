"""Gouk et al., Table 4: wide residual networks on CIFAR-100. Every row has BatchNorm, so "None" is its "Batchnorm"."""

from benchmarks.experiment import main
from benchmarks.gouk import ROWS, first_steps, projections
from lipreg.study import Study, dropout

PUBLISHED = {
    "WRN-16-4": (0.7534, 0.7572, 0.7612, 0.7651, 0.7643, 0.7627),
    "WRN-16-8": (0.7765, 0.7801, 0.7846, 0.7903, 0.7854, 0.7895),
}

STUDIES = {
    column: Study(
        "cifar100",
        data_args={"batch_size": 50, "augment": True},
        model="WideResNet",
        model_args={"depth": 16, "width": width},
        methods=[
            dropout(0.3),
            *projections((87, 47, 9.4), (87, 38, 11)),
            *(dropout(0.3) + method for method in projections((80, 21, 10), (77, 59, 5.5))),
        ],
        epochs=200,
        seeds=1,
        title=f"Gouk Table 4: {column}",
        published=dict(zip((row for row in ROWS if row != "BatchNorm"), PUBLISHED[column], strict=True)),
    )
    for column, width in {"WRN-16-4": 4, "WRN-16-8": 8}.items()
}
REDUCED = {
    "WRN-16-4": first_steps(STUDIES["WRN-16-4"], rows=5_000, epochs=2),
    "WRN-16-8": first_steps(STUDIES["WRN-16-8"], rows=5_000, epochs=1),
}

if __name__ == "__main__":
    main(__file__, __doc__, STUDIES, REDUCED)
