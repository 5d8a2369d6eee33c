"""Triton and CUDA kernels and their launchers, named after the operations in `fastrobust.ops`.

This folder has no __init__.py, so that in a checkout it does not hide the package `kernels`, which
transformers imports.
"""

from fastrobust.kernels.convolution import conv, conv_method
from fastrobust.kernels.cuda import (
    corner_step,
    flow_step,
    lattice_step,
    transport,
    warp,
    warp_gradient,
)
from fastrobust.kernels.epilogue import pointwise
from fastrobust.kernels.odds import log_odds_ascent
from fastrobust.kernels.plane import to_plane
from fastrobust.kernels.pool import max_pool, max_unpool, pools
from fastrobust.kernels.rows import pair_ascent, step, topk
from fastrobust.kernels.start import random_start

__all__ = [
    "conv",
    "conv_method",
    "corner_step",
    "flow_step",
    "lattice_step",
    "log_odds_ascent",
    "max_pool",
    "max_unpool",
    "pair_ascent",
    "pointwise",
    "pools",
    "random_start",
    "step",
    "to_plane",
    "topk",
    "transport",
    "warp",
    "warp_gradient",
]
