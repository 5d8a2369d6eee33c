"""Triton kernels and their launchers, under the names of the operations in `fastrobust.ops`."""

from fastrobust.kernels.convolution import conv, conv_method
from fastrobust.kernels.epilogue import pointwise
from fastrobust.kernels.plane import to_plane
from fastrobust.kernels.rows import pair_ascent, step, topk
from fastrobust.kernels.start import random_start

__all__ = [
    "conv",
    "conv_method",
    "pair_ascent",
    "pointwise",
    "random_start",
    "step",
    "to_plane",
    "topk",
]
