"""The Lipschitz constant of a whole network, and the robustness certificates that follow from it."""

from lipreg.bounds.attacks import Attack, attack
from lipreg.bounds.bound import LayerBound, LipschitzBound, lipschitz_bound
from lipreg.bounds.certification import Certificate, certify
from lipreg.bounds.worst_case import WorstCase

__all__ = ["Attack", "Certificate", "LayerBound", "LipschitzBound", "WorstCase", "attack", "certify", "lipschitz_bound"]
