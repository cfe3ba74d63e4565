"""``lipreg fit``: train and test one model from a YAML file, on LightningCLI."""

import shlex
import warnings
from functools import partial
from pickle import UnpicklingError
from typing import Any

import torch
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from typing_extensions import override

from lipreg.data import NoisyDataModule
from lipreg.models.base import Architecture
from lipreg.prediction import CHECKPOINT_KEY, describe


def run(arguments: list[str]) -> int:
    warnings.filterwarnings("ignore", "LightningCLI's args parameter")  # they are the command line's, less "fit"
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
            _check_checkpoint(checkpoint, cli.model)
        strategy = cli.trainer.strategy
        strategy.checkpoint_io = _WithDescription(strategy.checkpoint_io, describe(cli.model, cli.datamodule))
        cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=checkpoint, weights_only=True)
    except MisconfigurationException as error:
        raise ValueError(error) from error
    saved = getattr(cli.trainer.checkpoint_callback, "best_model_path", None) or None
    if len(cli.datamodule.test):
        cli.trainer.test(cli.model, datamodule=cli.datamodule, ckpt_path=saved, weights_only=True)
    if cli.trainer.is_global_zero and saved:
        print(f"Checkpoint: {saved}")
        print(f"Predict:    lipreg predict {shlex.quote(saved)} NEW_ROWS --out predictions.csv")
    if cli.trainer.is_global_zero and cli.trainer.logger:
        print(f"Dashboard:  tensorboard --logdir {shlex.quote(str(cli.trainer.log_dir))}")
    return 0


def _check_checkpoint(path: str, model: Architecture) -> None:
    try:
        model.load_state_dict(torch.load(path, "cpu", weights_only=True)["state_dict"])
    except (UnpicklingError, EOFError, LookupError, RuntimeError) as error:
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
        for name in ("input_shape", "num_classes"):
            parser.link_arguments("data", f"model.init_args.{name}", partial(_once_set_up, name), "instantiate")


def _once_set_up(name: str, data: NoisyDataModule) -> Any:
    data.setup()
    return getattr(data, name)


class _Parser(LightningArgumentParser):
    """Lightning 2.6 calls two things that jsonargparse 5 has renamed."""

    def instantiate_classes(self, config: Any) -> Any:
        return self.instantiate(config)

    @override
    def save(self, *args: Any, skip_none: bool = False, **kwargs: Any) -> None:  # type: ignore[override]
        super().save(*args, **kwargs)
