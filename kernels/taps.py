"""Which input pixels a convolution, or its input gradient, reads for an output pixel.

The input gradient of a strided convolution is split into phases: the pixels whose coordinates are
equal modulo the stride all use the same few taps. The geometry is passed at run time, so a few
compiled kernels serve a network.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastrobust.ops.layers import Filter

GEOMETRY = ["batch", "in_h", "in_w", "out_h", "out_w", "kernel_h", "kernel_w", "pad_h", "pad_w"]
GEOMETRY += ["in_step", "out_step", "tap_step"]


def geometry(x: Tensor, out: Tensor, filter: Filter, transposed: bool) -> dict[str, int]:
    sides, stride = (*x.shape[2:], *out.shape[2:]) or (1, 1, 1, 1), filter.stride[0]
    steps = (1, stride, -1) if transposed else (stride, 1, 1)
    values = len(x), *sides, *filter.kernel, *filter.padding, *steps
    return dict(zip(GEOMETRY, values, strict=True))


@triton.jit
def axis(
    i: tl.tensor,
    phase: tl.tensor,
    kernel: tl.tensor,
    pad: tl.tensor,
    in_step: tl.tensor,
    out_step: tl.tensor,
    tap_step: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For output ``i * out_step + phase``: its first tap, how many, and what the first one reads.

    Each further tap is `out_step` on in the filter, and `tap_step` on in the input.
    """
    first = (phase + pad) % out_step
    origin = i * in_step - (phase + pad) // out_step * tap_step
    return first, tl.cdiv(kernel - first, out_step), origin


@triton.jit
def advance(
    r: tl.tensor,
    s: tl.tensor,
    c: tl.tensor,
    columns: tl.tensor,
    in_c: tl.tensor,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The next tap's row and column and its first channel, without a division."""
    tap_done = c + DEPTH >= in_c
    row_done = tap_done & (s + 1 >= columns)
    s = tl.where(row_done, 0, s + tap_done.to(tl.int32))
    return r + row_done.to(tl.int32), s, tl.where(tap_done, 0, c + DEPTH)
