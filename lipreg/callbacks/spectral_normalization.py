"""Spectral normalization as a callback."""

from functools import cached_property

from lipreg.constraints import SpectralSettings
from lipreg.constraints.settings import Bound, ConvNorm
from lipreg.layers import Selectors

from .constraint import ConstraintCallback


class SpectralNormalization(ConstraintCallback):
    """Train each layer as ``scale * W / sigma(W)`` (Miyato et al.; Sharma et al., Eq. 15 to 18), in place.

    The model holds the normalized weights under their usual names, so its checkpoints load without lipreg and
    inference costs nothing extra.

    Args:
        scale: The l2 norm of each layer, or a mapping from selector to norm, as the projection's ``bound`` is.
        layers: One selector or several, as in `LipschitzProjection`. By default, every dense, convolution, recurrent
            and attention weight.
        conv: ``"operator"`` takes a convolution's true norm, at the input size that it sees. ``"reshape"`` takes that
            of its flattened kernel, which is no bound.
        iterations: A fixed number of warm Lanczos steps after each update. By default the effort follows how fast each
            weight moves. ``iterations=1, conv="reshape"`` is the published method, and follows
            ``torch.nn.utils.parametrizations.spectral_norm`` to rounding.
        relative: Take ``scale`` as a multiple of each layer's own norm at the start, as fine-tuning needs.

    Examples:
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[SpectralNormalization(layers="critic.*")])
    """

    settings: SpectralSettings

    def __init__(
        self,
        *,
        scale: Bound = 1.0,
        layers: Selectors | None = None,
        conv: ConvNorm = "operator",
        iterations: int | None = None,
        relative: bool = False,
    ) -> None:
        super().__init__(SpectralSettings(scale, layers, conv, iterations, relative))

    @cached_property  # Lightning reads it for every hook
    def state_key(self) -> str:  # type: ignore[override]
        settings, key = self.settings, {}
        if isinstance(settings.bound, dict) or settings.relative:  # otherwise the key must match older checkpoints'
            key = {
                "scale": list(settings.bound) if isinstance(settings.bound, dict) else None,
                "relative": settings.relative,
            }
        return self._generate_state_key(layers=settings.layers, conv=settings.conv, **key)
