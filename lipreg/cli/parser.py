"""The options of each command. One that is not given stays None, and keeps the default of the Python interface."""

import argparse
from typing import Any, NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"lipreg: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lipreg", description="Regularize a network by controlling its Lipschitz constant.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    def command(name: str, text: str, add_help: bool = True) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, add_help=add_help)

    demo = command("demo", "Compare every method on handwritten digits, offline, in a minute or so.")
    study = command("study", "Compare regularizers on your data. Run it again to continue after a stop.")
    predict = command("predict", "Predict new rows with a study's model, or a checkpoint of lipreg fit.")
    command("fit", "Train and test one model from a YAML file: fit --config run.yaml.", add_help=False)

    several: dict[str, Any] = {"nargs": "+", "action": "extend"}  # a repeated option adds to the earlier values
    decimal: dict[str, Any] = {
        "choices": (".", ","),
        "metavar": "MARK",
        "help": "'.' or ',', where numbers could be read either way",
    }
    add = study.add_argument_group("data").add_argument
    add("source", help="a data set's name, such as digits or adult, or a CSV, Excel (.xlsx), Parquet or .npz file")
    add("--target", metavar="COLUMN", help="the column of a table to predict")
    add("--drop", **several, metavar="COLUMN", help="columns to leave out")
    add("--categorical", **several, metavar="COLUMN", help="columns of numbers that are categories")
    add("--decimal", **decimal)
    add("--task", choices=("classification", "regression"), help="if the target's values would suggest the other")
    add("--data-dir", metavar="DIR", help="where named sets are kept (default: ~/.cache/lipreg)")
    add("--max-train-rows", type=int, metavar="N", help="train on a random sample of at most N rows")

    add = study.add_argument_group("what to compare").add_argument
    add("--noise", **several, type=float, metavar="T", help="training noise levels (default: 0)")
    add(
        "--noise-kind",
        choices=("class", "feature", "label"),
        help="inputs get noise by their class's spread, which gives the label away, or by all rows' spread; or that "
        "share of the labels is redrawn (default: class)",
    )
    add("--seeds", type=int, metavar="N", help="how many times to repeat everything (default: 5)")
    add(
        "--methods",
        **several,
        metavar="NAME",
        help="beside the baselines: dropout, l2, darc1, lcnn, jacobian, spectral-norm, projection-l1, projection-l2, "
        "projection-linf, clip-l2 (default: all)",
    )
    add("--bounds", **several, type=float, metavar="B", help="for the projections (default: fractions of free norms)")

    add = study.add_argument_group("scores").add_argument
    add(
        "--select",
        metavar="SCORE",
        help="on which validation chooses: accuracy, noisy_accuracy, attacked_accuracy, calibration_error or loss; for "
        "a continuous target r2, noisy_r2 or loss (default: accuracy, or r2)",
    )
    add("--scores", nargs="+", metavar="SCORE", help="measure only these, such as accuracy alone (default: all)")
    add("--test-noise", type=float, metavar="S", help="as a share of each feature's deviation (default: 0.5)")
    add("--attack-radius", type=float, metavar="R", help="as a share of the rows' l2 spread (default: 0.15)")

    add = study.add_argument_group("training").add_argument
    add(
        "--model",
        metavar="NAME",
        help="an architecture of lipreg.models, or your own as module:function (default: MLP)",
    )
    add("--hidden", nargs="+", type=int, metavar="WIDTH", help="the MLP's hidden layers (default: 256 256)")
    add("--epochs", type=int, metavar="N", help="(default: 30)")
    add("--batch-size", type=int, metavar="N", help="(default: 128)")
    add("--lr", type=float, help="the learning rate (default: the architecture's)")

    for subparser in (demo, study):
        group = subparser.add_argument_group("running")
        group.add_argument(
            "--out", metavar="DIR", help="the folder to start or extend (default: a new one under runs/)"
        )
        group.add_argument("--accelerator", choices=("cpu", "gpu"), help="(default: the GPUs, if there are any)")
        add = group.add_mutually_exclusive_group().add_argument
        add("--workers", type=int, metavar="N", help="runs at once (default: as the cores, GPUs and memory allow)")
        add("--ray", metavar="ADDRESS", help="run on this Ray cluster")

    add = predict.add_argument
    add("study", metavar="STUDY", help="a study's folder, or a checkpoint of lipreg fit")
    add(
        "rows",
        metavar="NEW_ROWS",
        help="a table with the columns that the model was trained on, or an .npz file with x",
    )
    add("--out", metavar="FILE", default="predictions.csv", help="the CSV file to write (default: predictions.csv)")
    add("--keep", **several, default=[], metavar="COLUMN", help="columns to copy beside the predictions, such as an id")
    add("--decimal", **decimal)
    return parser
