"""The sets of images that an adversary may choose from."""

from fastrobust.threats.base import Noise, Threat
from fastrobust.threats.jpeg import JPEG
from fastrobust.threats.lp import L1, L2, Linf
from fastrobust.threats.lpips import LPIPS
from fastrobust.threats.recolor import ReColor
from fastrobust.threats.spatial import Elastic, StAdv
from fastrobust.threats.wasserstein import Wasserstein

__all__ = [
    "JPEG",
    "L1",
    "L2",
    "LPIPS",
    "Elastic",
    "Linf",
    "Noise",
    "ReColor",
    "StAdv",
    "Threat",
    "Wasserstein",
]
