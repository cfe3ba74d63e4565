"""``lipreg fit``: train and test one model from a YAML file, on LightningCLI."""

import shlex
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from typing_extensions import override

from lipreg.bounds import certify
from lipreg.checks import number
from lipreg.data import NoisyDataModule
from lipreg.models.base import Architecture
from lipreg.prediction import CHECKPOINT_KEY, describe
from lipreg.prediction.stored import read_model_file


def run(arguments: list[str]) -> int:
    warnings.filterwarnings("ignore", "LightningCLI's args parameter")  # `args` is sys.argv without "fit"
    warnings.filterwarnings("ignore", ".*does not have many workers")  # batches are slices of tensors in memory
    warnings.filterwarnings("ignore", ".*smaller than the logging interval")  # the models log once an epoch
    try:
        cli = _CLI(
            Architecture,
            NoisyDataModule,
            subclass_mode_model=True,
            args=arguments,
            run=False,
            seed_everything_default=0,
            trainer_defaults={"default_root_dir": "runs", "max_epochs": 30},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # the models load from their checkpoints without the parser
            parser_class=_Parser,
            parser_kwargs={"prog": "lipreg fit", "exit_on_error": False},
        )
        if checkpoint := cli.config["ckpt_path"]:
            _load_weights(checkpoint, cli.model)
        radii = _radii_to_certify(cli)
        strategy = cli.trainer.strategy
        strategy.checkpoint_io = _WithDescription(strategy.checkpoint_io, describe(cli.model, cli.datamodule))
        cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint, weights_only=True)
    except MisconfigurationException as error:
        raise ValueError(error) from error
    saved = getattr(cli.trainer.checkpoint_callback, "best_model_path", None) or None
    if len(cli.datamodule.test):
        cli.trainer.test(cli.model, datamodule=cli.datamodule, ckpt_path=saved, weights_only=True)
    if not cli.trainer.is_global_zero:
        return 0
    if saved:
        print(f"Checkpoint: {saved}")
        print(f"Predict:    lipreg predict {shlex.quote(saved)} NEW_ROWS --out predictions.csv")
    if cli.trainer.logger:
        print(f"Dashboard:  tensorboard --logdir {shlex.quote(str(cli.trainer.log_dir))}")
    if radii:
        if saved:
            _load_weights(saved, cli.model)  # spawned processes hand back the last weights, not those that were kept
        certificate = certify(cli.model.cpu().float(), cli.datamodule.test_dataloader(), p=2)
        for radius in radii:
            print(f"Certified test accuracy at l2 radius {radius:.4g}: {certificate.accuracy(radius):.2%}")
    return 0


def _radii_to_certify(cli: LightningCLI) -> list[float]:
    """Return the radii, in the units of the model's input. What cannot be certified is refused before training."""
    asked = cli.config["certify"]
    can_certify = cli.datamodule.num_classes is not None and len(cli.datamodule.test) > 0
    if asked is None:
        return [cli.model.radius * thirds / 3 for thirds in (1, 2, 3)] if cli.model.radius and can_certify else []
    if asked != [] and not can_certify:
        raise ValueError("certify needs a target with classes, and test rows")
    return [number("certify", radius) for radius in (asked if isinstance(asked, list) else [asked])]


def _load_weights(path: str, model: Architecture) -> None:
    try:
        model.load_state_dict(read_model_file(Path(path))[1])
    except RuntimeError as error:
        raise ValueError(f"{path} is not a checkpoint of this {type(model).__name__}") from error


class _WithDescription(CheckpointIO):
    """Adds to each checkpoint what ``lipreg predict`` needs. A callback would miss checkpoints of weights alone."""

    def __init__(self, inner: CheckpointIO, description: dict[str, Any]) -> None:
        self.inner, self.description = inner, description

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self.inner.save_checkpoint(checkpoint | {CHECKPOINT_KEY: self.description}, *args, **kwargs)

    @override
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.inner.load_checkpoint(*args, **kwargs)

    @override
    def remove_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.inner.remove_checkpoint(*args, **kwargs)

    @override
    def teardown(self) -> None:
        self.inner.teardown()


class _CLI(LightningCLI):
    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to resume from.")
        parser.add_argument(
            "--certify",
            type=float | list[float] | None,
            help="The l2 radii at which to print the certified accuracy. By default thirds of the model's radius.",
        )
        for name in ("input_shape", "num_classes"):
            parser.link_arguments("data", f"model.init_args.{name}", partial(_once_set_up, name), "instantiate")


def _once_set_up(name: str, data: NoisyDataModule) -> Any:
    data.setup()
    return getattr(data, name)


class _Parser(LightningArgumentParser):
    """Lightning 2.6 uses two names that jsonargparse has deprecated, each of which would print a warning."""

    def instantiate_classes(self, config: Any) -> Any:
        return self.instantiate(config)

    @override
    def save(self, *args: Any, skip_none: bool = False, **kwargs: Any) -> None:  # type: ignore[override]
        super().save(*args, **kwargs)
