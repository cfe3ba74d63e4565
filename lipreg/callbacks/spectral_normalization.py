"""Spectral normalization as a callback."""

from torch import nn
from typing_extensions import override

from lipreg.constraints import Normalization, SpectralSettings
from lipreg.constraints.settings import ITERATIONS, ConvNorm
from lipreg.layers import Selectors

from .constraint import ConstraintCallback


class SpectralNormalization(ConstraintCallback):
    """Train each layer as ``scale * W / sigma(W)`` (Miyato et al.; Sharma et al., Eq. 15 to 18), in place.

    The model holds the normalized weights under their usual names, so its checkpoints load without lipreg and
    inference costs nothing extra.

    Args:
        scale: The l2 norm of each layer.
        layers: One selector or several, as in `LipschitzProjection`. By default, every dense, convolution, recurrent
            and attention weight.
        conv: ``"operator"`` takes a convolution's true norm, at the input size that it sees. ``"reshape"`` takes that
            of its flattened kernel, which is no bound.
        iterations: Warm Lanczos steps after each update. ``iterations=1, conv="reshape"`` is the published method, and
            follows ``torch.nn.utils.parametrizations.spectral_norm`` to rounding.

    Example:
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[SpectralNormalization(layers="critic.*")])
    """

    def __init__(
        self,
        *,
        scale: float = 1.0,
        layers: Selectors | None = None,
        conv: ConvNorm = "operator",
        iterations: int = ITERATIONS,
    ) -> None:
        super().__init__()
        self.settings = SpectralSettings(scale, layers, conv, iterations)
        self.p = self.settings.p

    @property
    @override
    def state_key(self) -> str:
        return self._generate_state_key(layers=self.settings.layers, conv=self.settings.conv)

    @override
    def _build(self, model: nn.Module) -> Normalization:
        return Normalization(model, self.settings)
