"""Gouk's projection as a callback."""

from functools import cached_property

from lipreg.constraints import ProjectionSettings
from lipreg.constraints.settings import Bound, ProjectionMethod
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
            BatchNorm channels that exceed the bound. ``"orthogonal"``, with ``p=2``, keeps every singular value of a
            dense layer, or of a convolution whose stride equals its kernel, at the bound, and clips the other layers.
        relative: Take ``bound`` as a multiple of each layer's own norm at the start, as fine-tuning needs. BatchNorm
            is then left free unless a selector names it alone.
        strict: Prove after every update that the l2 bounds hold within 0.1%. Otherwise they hold within 1% in each
            validation and checkpoint, and as a rule within 5% in between. The other norms are always exact.
        network: Take ``bound`` as the Lipschitz constant of the whole model or, given a glob for names or class names,
            of each submodule that it matches. The layers get the common bound that this calls for.
        input_name: With ``network``, the argument of ``forward`` that the constant is for, if it takes several tensors.
            By default the one with a usual name, such as ``x``, or else the first that is no time or mask.

    Examples:
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[LipschitzProjection({"Conv*": 20, "Linear": 4}, p="inf")])
    """

    settings: ProjectionSettings

    def __init__(
        self,
        bound: Bound,
        p: Order,
        *,
        layers: Selectors | None = None,
        method: ProjectionMethod = "rescale",
        relative: bool = False,
        strict: bool = False,
        network: bool | str = False,
        input_name: str | None = None,
    ) -> None:
        super().__init__(ProjectionSettings(bound, p, layers, method, relative, strict, network, input_name))

    @cached_property  # Lightning reads it for every hook
    def state_key(self) -> str:  # type: ignore[override]
        settings = self.settings
        selectors = list(settings.bound) if isinstance(settings.bound, dict) else None
        key = {"layers": settings.layers, "bound": selectors, "method": settings.method, "relative": settings.relative}
        return self._generate_state_key(
            p=settings.p, **key, **{"network": settings.network} if settings.network else {}
        )
