"""Gouk's projection as a callback."""

from torch import nn
from typing_extensions import override

from lipreg.constraints import Projection, ProjectionSettings
from lipreg.constraints.settings import Bound, Method
from lipreg.layers import Selectors
from lipreg.norms import Order

from .constraint import ConstraintCallback


class LipschitzProjection(ConstraintCallback):
    """Keep each layer's operator norm within a bound: ``W <- W / max(1, ||W||_p / bound)`` (Gouk et al., Eq. 14).

    The projection runs before the first forward pass and after every optimizer update. The model is not changed in any
    other way, so its checkpoints load without lipreg.

    Args:
        bound: The bound on each layer, or a mapping from selector to bound, where the first match wins and unmatched
            layers are left free.
        p: The norm: ``1``, ``2`` or ``"inf"``.
        layers: One selector or several: a class, or a glob for a class name (``"Conv*"``) or a dotted name
            (``"critic.*"``). By default, every dense, convolution, recurrent, attention and BatchNorm weight.
        method: ``"rescale"`` shrinks the whole layer. ``"clip"`` shrinks only the rows, columns, singular values or
            BatchNorm channels that exceed the bound.
        relative: Take ``bound`` as a multiple of each layer's own norm at the start, as fine-tuning needs. BatchNorm
            is then left free unless a selector names it alone.

    Example:
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[LipschitzProjection({"Conv*": 20, "Linear": 4}, p="inf")])
    """

    def __init__(
        self,
        bound: Bound,
        p: Order,
        *,
        layers: Selectors | None = None,
        method: Method = "rescale",
        relative: bool = False,
    ) -> None:
        super().__init__()
        self.settings = ProjectionSettings(bound, p, layers, method, relative)
        self.p = self.settings.p

    @property
    @override
    def state_key(self) -> str:
        settings = self.settings
        selectors = list(settings.bound) if isinstance(settings.bound, dict) else None
        return self._generate_state_key(
            p=settings.p, layers=settings.layers, bound=selectors, method=settings.method, relative=settings.relative
        )

    @override
    def _build(self, model: nn.Module) -> Projection:
        return Projection(model, self.settings)
