"""What TensorBoard shows of a run: the grouped charts, the figure of norms by layer, and the HParams tab."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from lipreg.norms import NORMS, order_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Layout = dict[str, dict[str, list[Any]]]

# Matches the start of a user's training or validation tag. It rules out test results and lipreg's own tags, in which
# a layer's name may contain "loss" or "acc".
_USERS = "(?!by_epoch/|test|result/|(val/)?(complexity/|operator_norm_)|bound_)"
SCORES = {"Loss": f"{_USERS}.*[Ll]oss", "Accuracy": f"{_USERS}(.*[^A-Za-z])?[Aa]cc(uracy)?(?![a-z])"}
"""The patterns, for `re.match`, of the tags under which users log their loss and accuracy."""

_CHARTS = {
    "Training": SCORES,
    "Complexity": {
        "Product of layer norms, log10": "complexity/(.*/)?log10_product_",
        "Jacobian": "complexity/(.*/)?jacobian$",
        "Margin": "complexity/.*margin$",
        "Squared weights (L2)": "complexity/(.*/)?l2$",
        "DARC1": "complexity/(.*/)?darc1$",
        "LCNN": "complexity/(.*/)?lcnn$",
        "Stable rank": "complexity/(.*/)?stable_rank$",
        "Generalization measures, log10": "complexity/(.*/)?log10_(?!product)",
    },
    "Penalties": {"Unweighted terms": "penalty/"},
    "Norms of all layers": {order_label(p): f"operator_norm_{norm}/" for norm, p in NORMS.items()},
}
_MOST_NAMES = 24  # more layers than this share a chart, and the figure numbers them


def layout(tags: Iterable[str], by: str, prefix: str = "") -> Layout:
    """The argument of `SummaryWriter.add_custom_scalars`: the charts for which some of these tags have data.

    Args:
        tags: The run's series.
        by: What their horizontal axis counts, `"epoch"` or `"step"`, for the headings.
        prefix: A pattern for what stands before each tag in the event file.

    Examples:
        >>> {group: list(charts) for group, charts in layout(["val/loss", "lr"], by="epoch").items()}
        {'Training, by epoch': ['Loss']}
    """
    tags = list(tags)
    # The bounds' charts join this group: TensorBoard would put a group of their own last if the first run lacked it.
    groups = _CHARTS | {"Training": SCORES | _bound_charts(tags)}
    result: Layout = {}
    for group, charts in groups.items():
        for title, pattern in charts.items():
            if any(re.match(pattern, tag) for tag in tags):
                result.setdefault(f"{group}, by {by}", {})[title] = ["Multiline", [prefix + pattern]]
    return result


def is_charted(tag: str) -> bool:
    """Whether some chart would draw this series."""
    return tag.startswith("bound_") or any(re.match(each, tag) for group in _CHARTS.values() for each in group.values())


def _bound_charts(tags: list[str]) -> dict[str, str]:
    charts = {}
    for norm, p in NORMS.items():
        both = f"(operator_norm|bound)_{norm}/"
        layers = [tag.partition("/")[2] for tag in tags if tag.startswith(f"bound_{norm}/")]
        if len(layers) > _MOST_NAMES:
            charts[f"All layers: {order_label(p)} norm and bound"] = both
        else:
            charts |= {f"{layer}: {order_label(p)} norm and bound": f"{both}{re.escape(layer)}$" for layer in layers}
    return charts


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
        axes.set_ylabel(f"{order_label(NORMS[norm])} norm")
        axes.spines[["top", "right"]].set_visible(False)
    if len(values) <= _MOST_NAMES:
        axes.set_xticks(positions, values, rotation=90, fontsize="small", parse_math=False)
    else:
        axes.set_xlabel("layer")
    return figure


def write_hparams(writer: Any, settings: Mapping[str, Any], tags: Iterable[str]) -> None:
    """Give the HParams tab a run's settings, and name the series whose last values it shows beside them.

    TensorBoard keeps a run's first such declaration. `add_hparams` would also write a point into each of the series.
    """
    from torch.utils.tensorboard.summary import hparams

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
