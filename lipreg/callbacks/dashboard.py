"""The TensorBoard dashboard: grouped charts, the figure of norms by layer, and the HParams tab."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer

from lipreg.callbacks.constraint import ConstraintCallback
from lipreg.constraints import ProjectionSettings
from lipreg.functional.summary import NORMS
from lipreg.norms import order_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHARTS = {
    "Training": {"Loss": ".*loss.*", "Accuracy": ".*acc.*"},
    "Complexity": {
        "Squared weights (L2)": "complexity/(.*/)?l2$",
        "DARC1": "complexity/(.*/)?darc1$",
        "LCNN": "complexity/(.*/)?lcnn$",
        "Jacobian": "complexity/(.*/)?jacobian$",
        "Margin": "complexity/.*margin$",
        "Stable rank": "complexity/.*stable_rank$",
        "Product of layer norms, log10": "complexity/.*log10_product_.*",
        "Generalization measures, log10": "complexity/.*log10_(?!product).*",
    },
    "Penalties in training": {"Unweighted terms": "penalty/.*"},
    "Operator norm by layer": {norm: f"operator_norm_{norm}/.*" for norm in NORMS},
}
LAYOUT = {
    group: {title: ["Multiline", [pattern]] for title, pattern in charts.items()} for group, charts in _CHARTS.items()
}
"""For `SummaryWriter.add_custom_scalars`. However many layers there are, their norms take three charts."""

_HEADLINES = ("l2", "darc1", "lcnn", "jacobian", "margin", "stable_rank", "log10_product_l2")
_MOST_NAMES = 24  # with more layers than this, the figure numbers them


def tensorboard_loggers(trainer: Trainer) -> list[Any]:
    """The loggers, of either Lightning package, that write event files from this process."""
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger for logger in loggers if hasattr(type(getattr(logger, "experiment", None)), "add_custom_scalars")]


def constraint_bounds(trainer: Trainer) -> dict[str, dict[str, float]]:
    """For each norm, the bounds that the Trainer's constraints put on layers."""
    bounds: dict[str, dict[str, float]] = {norm: {} for norm in NORMS}
    for constraint in _constraints(trainer):
        bounds[order_name(constraint.p)] |= constraint.bounds
    return bounds


def norms_figure(norms: Mapping[str, Mapping[str, float]], bounds: Mapping[str, Mapping[str, float]]) -> "Figure":
    """Draw each layer's operator norm beside its bound, as in Figure 2 of Gouk et al.

    Args:
        norms: For each of `"l1"`, `"l2"` and `"linf"`, the layers' norms by name.
        bounds: The same for the bounds. Layers and norms that have none can be missing.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4, 1 + 1.4 * len(norms)), dpi=150, layout="constrained")  # legible at a card's width
    panels = figure.subplots(len(norms), sharex=True, squeeze=False)[:, 0]
    for axes, (norm, values) in zip(panels, norms.items(), strict=True):
        positions = range(len(values))
        axes.bar(positions, [value if math.isfinite(value) else math.nan for value in values.values()], label="norm")
        limits = bounds.get(norm, {})
        if marks := [(limits[name], index - 0.5, index + 0.5) for index, name in enumerate(values) if name in limits]:
            axes.hlines(*zip(*marks, strict=True), color="tab:red", label="bound")
            axes.margins(y=0.35)
            axes.legend(frameon=False, ncols=2, loc="upper right", borderaxespad=0)
        axes.set_ylabel(f"{norm} norm")
        axes.spines[["top", "right"]].set_visible(False)
    if len(values) <= _MOST_NAMES:
        axes.set_xticks(positions, values, rotation=90, fontsize="small", parse_math=False)
    else:
        axes.set_xlabel("layer")
    return figure


def declare_hparams(writer: Any, trainer: Any, pl_module: LightningModule, prefix: str) -> None:
    """Give the HParams tab the run's settings, and name the series whose last values it shows beside them.

    `log_hyperparams` would also write a made-up first point into each of those series.
    """
    from torch.utils.tensorboard.summary import hparams

    constraints = _constraints(trainer)
    settings: dict[str, Any] = {
        "constraint": ", ".join(f"{order_name(each.p)} {type(each).__name__}" for each in constraints) or "none",
        "bound": ", ".join(_strength(each.settings) for each in constraints) or "none",
    }
    for name in ("l2_weight", "darc1_weight", "lcnn_weight", "jacobian_weight"):
        if hasattr(pl_module, name):
            settings[name] = getattr(pl_module, name)
    for owner in (trainer.datamodule, pl_module):
        if owner is not None and owner._log_hyperparams:
            settings |= owner.hparams_initial
    monitored = [callback.monitor for callback in trainer.callbacks if getattr(callback, "monitor", None)]
    tags = [*monitored, "val/accuracy", "val/loss", *(prefix + name for name in _HEADLINES), "hp_metric"]
    for summary in hparams(_flattened(settings), dict.fromkeys(tags)):
        writer.file_writer.add_summary(summary)


def _flattened(settings: Mapping[Any, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat |= _flattened({f"{name}/{key}": item for key, item in value.items()})
        else:
            flat[str(name)] = value if type(value) in (int, float) else str(value)
    return flat


def _strength(settings: Any) -> str:
    return str(settings.bound if isinstance(settings, ProjectionSettings) else settings.scale)


def _constraints(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, ConstraintCallback)]
