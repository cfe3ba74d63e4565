"""Projection and spectral normalization for any PyTorch loop, attached to its optimizer."""

from .base import Constraint
from .projection import Projection, project_after_step
from .settings import ProjectionSettings, SpectralSettings
from .spectral import Normalization, normalize_spectrum

__all__ = [
    "Constraint",
    "Normalization",
    "Projection",
    "ProjectionSettings",
    "SpectralSettings",
    "normalize_spectrum",
    "project_after_step",
]
