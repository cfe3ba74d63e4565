"""Projection and spectral normalization for any PyTorch loop, attached to its optimizer."""

from .handle import Constraint
from .loops import normalize_spectrum, project_after_step
from .settings import ProjectionSettings, SpectralSettings

__all__ = ["Constraint", "ProjectionSettings", "SpectralSettings", "normalize_spectrum", "project_after_step"]
