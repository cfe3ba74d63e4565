"""What is done to the weights: one rule in each file. `settings` says which layer gets which."""

from .adapter import ShrinkAdapter
from .base import Rule
from .clip_kernel import ClipKernel
from .clip_lines import ClipLines
from .clip_matrix import ClipMatrix
from .normalize import Normalize
from .orthogonal import Orthogonal
from .rescale import Rescale

__all__ = ["ClipKernel", "ClipLines", "ClipMatrix", "Normalize", "Orthogonal", "Rescale", "Rule", "ShrinkAdapter"]
