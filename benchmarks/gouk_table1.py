"""Gouk et al., Table 1: the plain network and VGG19 on CIFAR-10.

No bounds are published for the plain network, so validation chooses among fractions of its unconstrained norms.
"""

from benchmarks.experiment import main
from benchmarks.gouk import ROWS, first_steps, projections
from lipreg.study import Study, batch_norm, dropout, projection

PUBLISHED = {
    "Plain": (0.8315, 0.8547, 0.8620, 0.8767, 0.8613, 0.8908, 0.8793),
    "VGG19": (0.8713, 0.8880, 0.8906, 0.8882, 0.8816, 0.8970, 0.9016),
}
SEARCH = [projection(p, fractions=(0.25, 0.5, 0.75)) for p in (1, "inf")]

STUDIES = {
    column: Study(
        "cifar10",
        data_args={"batch_size": 100, "augment": True},
        model=model,
        methods=[batch_norm(), dropout(0.5), *alone, *(dropout(0.5) + method for method in with_dropout)],
        epochs=140,
        seeds=1,
        title=f"Gouk Table 1: {column}",
        published=dict(zip(ROWS, PUBLISHED[column], strict=True)),
    )
    for column, model, alone, with_dropout in (
        ("Plain", "PlainCNN", SEARCH, SEARCH),
        ("VGG19", "VGG19", projections((48, 48), (48, 16)), projections((60, 60), (60, 20))),
    )
}
REDUCED = {"VGG19": first_steps(STUDIES["VGG19"], rows=5_000, epochs=4)}

if __name__ == "__main__":
    main(__file__, __doc__, STUDIES, REDUCED)
