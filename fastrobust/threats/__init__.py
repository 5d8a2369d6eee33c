"""The sets of images that an adversary may choose from."""

from fastrobust.threats.base import Noise, Threat
from fastrobust.threats.lp import L1, L2, Linf

__all__ = ["L1", "L2", "Linf", "Noise", "Threat"]
