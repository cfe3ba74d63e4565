"""Gouk et al., Table 3: a VGG-style network on SVHN."""

from benchmarks.experiment import main
from benchmarks.gouk import ROWS, first_steps, projections
from lipreg.study import Study, batch_norm, dropout

PUBLISHED = 0.9699, 0.9697, 0.9772, 0.9764, 0.9742, 0.9770, 0.9750

STUDIES = {
    "VGG": Study(
        "svhn",
        data_args={"batch_size": 100},
        model="SVHNNet",
        methods=[
            batch_norm(),
            dropout(0.5),
            *projections((28, 27), (20, 50)),
            *(dropout(0.5) + method for method in projections((20, 42), (20, 65))),
        ],
        epochs=17,
        seeds=1,
        title="Gouk Table 3",
        published=dict(zip(ROWS, PUBLISHED, strict=True)),
    )
}
REDUCED = {"VGG": first_steps(STUDIES["VGG"], rows=1_000, epochs=30)}

if __name__ == "__main__":
    main(__file__, __doc__, STUDIES, REDUCED)
