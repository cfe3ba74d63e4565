"""Sharma et al., Figure 1: a shallow network on four data sets, under seven methods and rising noise."""

from dataclasses import replace

from benchmarks.experiment import main
from benchmarks.sharma import methods, panels
from lipreg.study import Study

NOISE = 0, 0.2, 0.4, 0.6, 0.8, 1, 1.2, 2, 4, 6, 8  # section 3.1 has steps of 0.2, and section 3.3 steps of 2
WEIGHTS = 1e-4, 1e-3, 1e-2, 1e-1
PAPER = "the methods are alike up to noise 6; at 8 the Jacobian penalty leads, then spectral normalization and L2."

STUDIES = {
    name: Study(
        name,
        model="ShallowConvNet",
        methods=methods(WEIGHTS, WEIGHTS, (0.2, 0.4, 0.6, 0.8)),
        noise=NOISE,
        epochs=50,
        seeds=1,
        title=f"Sharma shallow: {name}",
    )
    for name in ("adult", "cod_rna", "covertype", "mnist")
}
REDUCED = {
    name: replace(
        STUDIES[name],
        data_args={"max_train_rows": rows, "max_eval_rows": rows},
        methods=methods(WEIGHTS[1:], WEIGHTS[1:], (0.2, 0.4)),
        noise=(0, 0.2, 0.6, 1, 2, 4, 8),
        epochs=epochs,
        seeds=3,
    )
    for name, rows, epochs in (
        ("adult", None, 10),
        ("cod_rna", 10_000, 20),
        ("covertype", 10_000, 15),
        ("mnist", 3_000, 10),
    )
}
# The paper's noise has each class's own deviations, and so gives the label away. These columns' noise does not.
REDUCED |= {
    f"{name}_feature": replace(
        study, data_args={**study.data_args, "noise_kind": "feature"}, seeds=1, title=f"{study.title}, feature noise"
    )
    for name, study in REDUCED.items()
}

if __name__ == "__main__":
    results = main(__file__, __doc__, STUDIES, REDUCED)
    print(f"Mean over {', '.join(results)}\n\n{panels(*results.values())}\n\nThe paper: {PAPER}")
