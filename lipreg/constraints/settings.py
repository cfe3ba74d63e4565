"""The constraints' arguments, checked, and the rule, tracker and bound that they give each layer."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from torch import nn

from lipreg.checks import abridged, number, one_of, whole_number
from lipreg.layers import Layer, Selectors, all_layers, as_selectors, choose_layers, once_each
from lipreg.norms import BlockTracker, IterativeTracker, Order, SoundTracker, Tracker, as_order, order_name

from . import rules
from .member import Member

Bound = float | Mapping[str, float] | Mapping[type, float] | Mapping[str | type, float]
ProjectionMethod = Literal["rescale", "clip", "orthogonal"]
ConvNorm = Literal["operator", "reshape"]


class Settings(ABC):
    """The arguments that both constraints take.

    Attributes:
        goal: The start of the summary's first sentence.
        warns_of_shrinking: Whether to warn if the first settling shrinks a layer heavily.
    """

    p = 2.0
    goal = method = ""
    network: bool | str = False
    input_name: str | None = None
    strict = warns_of_shrinking = False

    def __init__(self, name: str, bound: Bound, layers: Selectors | None, relative: bool, below: float | None) -> None:
        self.layers = None if layers is None else as_selectors(layers)
        self.relative = one_of("relative", relative, (True, False))
        self.bound: float | dict[str, float]
        if isinstance(bound, Mapping):
            self.bound = {
                selector: number(f"The {name} for {selector!r}", value, zero=True, below=None)
                for selector, value in zip(as_selectors(bound), bound.values(), strict=True)
            }
        else:
            self.bound = number(name, bound, below=below)

    def choose(self, candidates: Sequence[Layer]) -> dict[Layer, float]:
        """The chosen layers and their bounds. With ``relative``, BatchNorm is chosen only if a selector names it."""

        def is_optional(layer: Layer) -> bool:
            return layer.optional or (self.relative and layer.operator.is_diagonal)

        chosen = choose_layers(candidates, self.layers, self.bound, is_optional)
        return {layer: bound for layer, bound in chosen.items() if bound < math.inf}

    def members(self, model: nn.Module) -> tuple[list[Member], dict[str, str]]:
        """The chosen layers that can be constrained, and for each of the others the reason, by name."""
        chosen = self.choose(all_layers(model))
        obstacles = {layer.name: reason for layer in chosen if (reason := self._obstacle(layer))}
        reasons = abridged((f"{name} ({reason})" for name, reason in obstacles.items()), 4)
        if len(obstacles) == len(chosen):
            raise ValueError(f"There is no weight to constrain in {type(model).__name__}. {reasons}".strip())
        if obstacles:
            warnings.warn(f"These layers cannot be constrained: {reasons}.", stacklevel=4)
        able = {layer: bound for layer, bound in chosen.items() if layer.name not in obstacles}
        members = [Member(layer, *self._rule_and_tracker(layer), bound, self.relative) for layer, bound in able.items()]
        return members, obstacles

    def layer_bounds(self, model: nn.Module, members: Sequence[Member]) -> Any:
        """With ``network``, the `LayerBounds` that derives each member's bound from the traced graph; else None."""
        if self.network:
            from lipreg.bounds.layer_bounds import LayerBounds  # the tracer is slow to import

            layers = [member.layer for member in members]
            return LayerBounds(model, layers, self.network, members[0].asked, self.p, self.input_name)
        return None

    @abstractmethod
    def _rule_and_tracker(self, layer: Layer) -> tuple[rules.Rule, Tracker]: ...

    def _obstacle(self, layer: Layer) -> str | None:
        return layer.obstacle()


class ProjectionSettings(Settings):
    """See `lipreg.LipschitzProjection`."""

    def __init__(
        self,
        bound: Bound,
        p: Order,
        layers: Selectors | None = None,
        method: ProjectionMethod = "rescale",
        relative: bool = False,
        strict: bool = False,
        network: bool | str = False,
        input_name: str | None = None,
    ) -> None:
        super().__init__("bound", bound, layers, relative, below=None)
        self.p, self.method = as_order(p), one_of("method", method, get_args(ProjectionMethod))
        self.strict, self.warns_of_shrinking = one_of("strict", strict, (True, False)), not relative
        self.network = network if isinstance(network, str) else one_of("network", network, (True, False, "a glob"))
        self.input_name = input_name
        if input_name is not None and not network:
            raise ValueError("input_name says which input a network's constant is for, so it needs `network`.")
        if method == "orthogonal" and self.p != 2:
            raise ValueError(f"method='orthogonal' sets singular values, so it needs p=2, got p={p!r}.")
        if network and (relative or isinstance(bound, Mapping)):
            raise ValueError("With `network`, bound is one number, the network's constant, and cannot be relative.")
        kept = "every singular value at" if method == "orthogonal" else f"the {order_name(p)} norm at most"
        whole = "the network" if network is True else f"each {network!r}"
        self.goal = (
            "Projection keeps " + (f"the constant of {whole} at most {self.bound:.4g}, with " if network else "") + kept
        )

    def _rule_and_tracker(self, layer: Layer) -> tuple[rules.Rule, Tracker]:
        operator: Any = layer.operator
        is_exact = self.p != 2 or operator.is_diagonal
        tracker = (
            Tracker(operator, self.p) if is_exact else (SoundTracker if self.strict else IterativeTracker)(operator)
        )
        if layer.is_adapted:
            return rules.ShrinkAdapter(), tracker
        if self.method == "rescale":
            return rules.Rescale(), tracker
        if is_exact:
            return rules.ClipLines(), tracker
        if (dense := operator.as_dense()) is None or (self.method == "clip" and operator.spatial_axes):
            return rules.ClipKernel(), tracker
        if self.method == "clip":
            return rules.ClipMatrix(self.strict), BlockTracker(dense)
        return rules.Orthogonal(self.strict), IterativeTracker(dense)


class SpectralSettings(Settings):
    """See `lipreg.SpectralNormalization`."""

    def __init__(
        self,
        scale: Bound = 1.0,
        layers: Selectors | None = None,
        conv: ConvNorm = "operator",
        iterations: int | None = None,
        relative: bool = False,
    ) -> None:
        super().__init__("scale", scale, layers, relative, below=math.inf)
        self.conv = one_of("conv", conv, get_args(ConvNorm))
        self.iterations = None if iterations is None else whole_number("iterations", iterations, 1, 64)
        self.goal = "Spectral normalization keeps the " + "flattened weight's " * (conv == "reshape") + "l2 norm at"

    def choose(self, candidates: Sequence[Layer]) -> dict[Layer, float]:
        return once_each(super().choose([each for each in candidates if not each.operator.is_diagonal]))

    def _obstacle(self, layer: Layer) -> str | None:
        if layer.is_adapted:
            return "only a projection can hold a LoRA adapter"
        return "its gradient is sparse" if getattr(layer.module, "sparse", False) is True else layer.obstacle()

    def _rule_and_tracker(self, layer: Layer) -> tuple[rules.Rule, Tracker]:
        operator: Any = layer.operator
        rule = rules.Normalize(is_approximate=self.iterations == 1 and self.conv == "reshape")
        return rule, IterativeTracker(operator.flattened() if self.conv == "reshape" else operator, self.iterations)
