"""What the monitor adds to the event files of a Lightning Trainer's TensorBoard loggers."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lipreg.callbacks import dashboard
from lipreg.callbacks.constraint import ConstraintCallback
from lipreg.callbacks.measuring import Measurer
from lipreg.callbacks.penalty import Penalty
from lipreg.internals.lightning import logs_hyperparameters, steps_logged, writes_hp_metric
from lipreg.norms import order_name
from lipreg.terms import NAMES

_COPIES = "by_epoch/"
_HEADLINES = ("l2", "darc1", "lcnn", "jacobian", "margin", "stable_rank", "log10_product_l2")


class EventFiles:
    """Writes the dashboard of one `fit`.

    Lightning places every value at a step, and TensorBoard has no other axis. So each series that a chart draws is
    copied once an epoch to `by_epoch/<tag>`, with the epoch as its step.
    """

    def __init__(self) -> None:
        self._prefixes: list[str] = []  # what each monitor's tags begin with
        self._measured: dict[str, float] = {}  # what the monitors logged in this epoch
        self._logged: dict[str, Any] = {}  # `trainer.logged_metrics` as it was when the last epoch closed
        self._tags: dict[str, None] = {}  # the series that have a copy, in order
        self._layout: dashboard.Layout = {}
        self._has_hparams: set[int] = set()  # the `id` of each logger whose HParams are written

    def begin(self, trainer: Any, prefixes: list[str]) -> None:
        """Write the HParams ahead of Lightning's, which show only `hp_metric`. TensorBoard keeps the first."""
        self._prefixes = prefixes
        if _owners_of_hyperparameters(trainer):
            likely = ["val/accuracy", "val/loss", "hp_metric", *self._headlines()]
            self._declare_hparams(trainer, filter(writes_hp_metric, _tensorboard_loggers(trainer)), likely)

    def note(self, measured: Mapping[str, float]) -> None:
        """Take what a monitor has just logged."""
        self._measured |= measured

    def close_epoch(self, trainer: Any) -> None:
        """Copy the last epoch's values, and declare the charts that have data by now."""
        if not (loggers := _tensorboard_loggers(trainer)):
            return
        # Lightning keeps a value until it is logged again, so only a new object is a new point.
        logged = {tag: value for tag, value in trainer.logged_metrics.items() if value is not self._logged.get(tag)}
        values = {tag: value for tag, value in (logged | self._measured).items() if dashboard.is_charted(tag)}
        self._logged, self._measured = dict(trainer.logged_metrics), {}
        if not values:
            return
        self._tags |= dict.fromkeys(values)
        layout = self._current_layout(trainer)
        for logger in loggers:
            for tag, value in values.items():
                logger.experiment.add_scalar(_COPIES + tag, float(value), trainer.current_epoch)
            if layout != self._layout:  # TensorBoard shows a run's last layout
                logger.experiment.add_custom_scalars(layout)
        self._layout = layout
        if trainer.current_epoch >= (trainer.check_val_every_n_epoch or 1):  # by now the validation tags are known
            self._declare_hparams(trainer, filter(writes_hp_metric, loggers), self._columns(trainer))

    def end(self, trainer: Trainer) -> None:
        """Write any HParams still missing. With `default_hp_metric=False` they come last, so the user's own win."""
        self.close_epoch(trainer)
        self._declare_hparams(trainer, _tensorboard_loggers(trainer), self._columns(trainer))

    def draw(self, trainer: Trainer, measurer: Measurer, step: int) -> None:
        """Add the figure of the last norms and their bounds."""
        for logger in _tensorboard_loggers(trainer):
            figure = dashboard.norms_figure(measurer.norms, measurer.bounds(constraints_of(trainer)))
            logger.experiment.add_figure(f"{measurer.prefix}norm_by_layer", figure, step, close=False)

    def _current_layout(self, trainer: Any) -> dashboard.Layout:
        """One epoch makes no curve, so until the second has ended the charts draw the original series."""
        if trainer.current_epoch > 1:
            return dashboard.layout(self._tags, "epoch", _COPIES)
        return dashboard.layout(self._written(trainer), "step")

    def _written(self, trainer: Any) -> list[str]:
        """The tags that surely have a point by now. One that is logged by step has none before `log_every_n_steps`."""
        has_logged = 0 < trainer.log_every_n_steps <= steps_logged(trainer)
        return [tag for tag in self._tags if has_logged or tag not in self._logged or tag.startswith("val")]

    def _headlines(self) -> list[str]:
        return [prefix + name for prefix in self._prefixes for name in _HEADLINES]

    def _columns(self, trainer: Trainer) -> list[str]:
        scores = [tag for tag in self._tags if any(re.match(pattern, tag) for pattern in dashboard.SCORES.values())]
        own = ["hp_metric"] if "hp_metric" in trainer.logged_metrics else []
        return [*scores, *own, *(tag for tag in self._headlines() if tag in self._tags)]

    def _declare_hparams(self, trainer: Any, loggers: Iterable[Any], tags: list[str]) -> None:
        monitored = [callback.monitor for callback in trainer.callbacks if getattr(callback, "monitor", None)]
        for logger in loggers:
            if id(logger) not in self._has_hparams:
                self._has_hparams.add(id(logger))
                dashboard.write_hparams(logger.experiment, _settings(trainer), [*monitored, *tags])


def constraints_of(trainer: Any) -> list[Any]:
    """The Trainer's constraint callbacks."""
    return [callback for callback in trainer.callbacks if isinstance(callback, ConstraintCallback)]


def _tensorboard_loggers(trainer: Trainer) -> list[Any]:
    """The loggers, of either Lightning package, that write event files from this process."""
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger for logger in loggers if hasattr(type(getattr(logger, "experiment", None)), "add_custom_scalars")]


def _owners_of_hyperparameters(trainer: Any) -> list[Any]:
    owners = (trainer.datamodule, trainer.lightning_module)
    return [owner for owner in owners if owner is not None and logs_hyperparameters(owner)]


def _settings(trainer: Any) -> dict[str, Any]:
    """The constraints, the penalty weights and the saved hyperparameters."""
    constraints = constraints_of(trainer)
    settings: dict[str, Any] = {
        "constraint": ", ".join(f"{order_name(each.p)} {type(each).__name__}" for each in constraints) or "none",
        "bound": ", ".join(str(each.settings.bound) for each in constraints) or "none",
    }
    penalties = [callback for callback in trainer.callbacks if isinstance(callback, Penalty)]
    for name in NAMES:
        weights = [getattr(trainer.lightning_module, f"{name}_weight", None), *(getattr(p, name) for p in penalties)]
        if given := [float(weight) for weight in weights if isinstance(weight, int | float)]:
            settings[f"{name}_weight"] = sum(given)
    for owner in _owners_of_hyperparameters(trainer):
        settings |= owner.hparams_initial
    return settings
