"""The Lipschitz constant of a whole network, and the robustness certificates that follow from it."""

from lipreg.bounds.bound import LayerBound, LipschitzBound, lipschitz_bound
from lipreg.bounds.certification import Certificate, certify
from lipreg.bounds.worst_case import WorstCase

__all__ = ["Certificate", "LayerBound", "LipschitzBound", "WorstCase", "certify", "lipschitz_bound"]
