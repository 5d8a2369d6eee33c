"""A convolution of a large batch, one output pixel of many images at a time.

Every tap is then a plain matrix product, whose tiles Hopper's copy engine fetches, and taps that
fall on the padding are skipped: nearly a third of them on a 4 x 4 map.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from fastrobust.kernels.epilogue import (
    ADDEND,
    GATE,
    epilogue_arguments,
    new_activation,
    read_bias,
    rectified,
)
from fastrobust.kernels.taps import GEOMETRY, advance, axis, geometry
from fastrobust.ops.layers import Filter, channels_last

_ALIGNED = 16  # Bytes. The copy engine needs each pixel's channels to start at a multiple.
_HALF_TF32, _TF32 = 1 << 12, -(1 << 13)
# Tensor cores cut a float32 short, where PyTorch rounds it. That loses this share on average.
_CUT = tl.constexpr(0.72 * 2**-11)


@triton.jit
def _within(
    origin: tl.tensor, taps: tl.tensor, side: tl.tensor, tap_step: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """How many taps lie before the image, and how many then lie on it."""
    origin = tl.where(tap_step > 0, origin, side - 1 - origin)
    skipped = tl.maximum(-origin, 0)
    return skipped, tl.maximum(tl.minimum(side - origin, taps) - skipped, 0)


@triton.jit(do_not_specialize=["flags", "in_c", "out_c", *GEOMETRY])
def stacked_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    addend: tl.tensor_descriptor,
    gate: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    flags: tl.tensor,
    in_c: tl.tensor,
    out_c: tl.tensor,
    batch: tl.tensor,
    in_h: tl.tensor,
    in_w: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    kernel_h: tl.tensor,
    kernel_w: tl.tensor,
    pad_h: tl.tensor,
    pad_w: tl.tensor,
    in_step: tl.tensor,
    out_step: tl.tensor,
    tap_step: tl.tensor,
    IMAGES: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program computes IMAGES x CHANNELS outputs of a pixel, DEPTH products at a time."""
    program, panels, stacks = tl.program_id(0), tl.cdiv(out_c, CHANNELS), tl.cdiv(batch, IMAGES)
    n, m = program % panels * CHANNELS, program // panels % stacks * IMAGES
    # The edges have the fewest taps. Coming last, they even out the end of the launch.
    pixel = program // (panels * stacks)
    row, column = (pixel // out_w + 1) % out_h, (pixel + 1) % out_w
    first_r, rows, top = axis(
        row // out_step, row % out_step, kernel_h, pad_h, in_step, out_step, tap_step
    )
    first_s, columns, left = axis(
        column // out_step, column % out_step, kernel_w, pad_w, in_step, out_step, tap_step
    )
    above, rows = _within(top, rows, in_h, tap_step)
    before, columns = _within(left, columns, in_w, tap_step)
    source = top * in_w + left + (above * in_w + before) * tap_step
    tap = first_r * kernel_w + first_s + (above * kernel_w + before) * out_step

    total = tl.zeros((IMAGES, CHANNELS), tl.float32)
    r, s, c = 0, 0, 0
    for _ in range(rows * columns * tl.cdiv(in_c, DEPTH)):
        a = x.load([source + (r * in_w + s) * tap_step, m, c]).reshape(IMAGES, DEPTH)
        b = weight.load([tap + (r * kernel_w + s) * out_step, n, c]).reshape(CHANNELS, DEPTH)
        total = tl.dot(a, b.T, total)
        r, s, c = advance(r, s, c, columns, in_c, DEPTH)

    if x.dtype == tl.float32:
        total *= 1 + _CUT
    channel, pixel = n + tl.arange(0, CHANNELS), row * out_w + column
    y = total + read_bias(bias, channel, channel < out_c, flags)[None, :]
    if flags & ADDEND:
        y += addend.load([pixel, m, n]).reshape(IMAGES, CHANNELS).to(tl.float32)
    y = rectified(y, flags)
    if flags & GATE:
        y = tl.where(gate.load([pixel, m, n]).reshape(IMAGES, CHANNELS) > 0, y, 0.0)
    out.store([pixel, m, n], y.to(out.dtype).reshape(1, IMAGES, CHANNELS))


def _cheapest(count: int, costs: dict[int, float]) -> int:
    """The block size that covers `count` soonest, from each one's cost for an element."""
    return min(costs, key=lambda size: triton.cdiv(count, size) * size * costs[size])


def stacked_options(batch: int, in_c: int, out_c: int, size: int) -> dict[str, Any]:
    """Block sizes from the shape and the bytes of a value alone, so that a run repeats exactly."""
    return {
        "IMAGES": _cheapest(batch, {128: 1, 64: 1.4}),
        "CHANNELS": _cheapest(out_c, {128: 1, 64: 1.3, 32: 2, 16: 3.5}),
        "DEPTH": max(_cheapest(in_c * size, {128: 1, 64: 1.15, 32: 1.6}) // size, 16),
        "num_warps": 4,
        "num_stages": 3,
    }


def _spare(channels: int, like: Tensor) -> int:
    return -channels % (_ALIGNED // like.element_size())


def _tiles(values: Tensor, rows: int, channels: int) -> TensorDescriptor:
    """Channels-last values as (pixel, image, channel). What lies outside them reads as 0."""
    count, depth = values.shape[:2]
    size = values.numel() // count
    shape, strides = [size // depth, count, depth], [depth, size, 1]
    return TensorDescriptor(values, shape, strides, [1, rows, channels])


def _aligned(values: Tensor) -> Tensor:
    if spare := _spare(values.shape[1], values):
        return F.pad(values.movedim(1, -1), (0, spare)).contiguous().movedim(-1, 1)
    values = channels_last(values)
    return values.clone() if values.data_ptr() % _ALIGNED else values


def _weights(filter: Filter, dtype: torch.dtype, transposed: bool) -> Tensor:
    weights = _aligned(filter.folded(dtype, transposed))
    if dtype != torch.float32:
        return weights
    return ((weights.view(torch.int32) + _HALF_TF32) & _TF32).view(dtype)


def stacked(
    x: Tensor,
    filter: Filter,
    bias: Tensor | None,
    addend: Tensor | None,
    gate: Tensor | None,
    relu: bool,
    size: tuple[int, ...] | None,
) -> Tensor:
    (batch, channels, *sides), transposed = filter.output_shape(x, size), size is not None
    out = new_activation(x, (batch, channels + _spare(channels, x), *sides))
    options = stacked_options(batch, x.shape[1], channels, x.element_size())
    images, panel, depth = (options[name] for name in ("IMAGES", "CHANNELS", "DEPTH"))
    key = "stacked", x.dtype, transposed
    weights = filter.layout(key, lambda: _weights(filter, x.dtype, transposed))
    bias, *outputs, flags = epilogue_arguments(out, bias, addend, gate, relu)
    blocks = triton.cdiv(batch, images) * triton.cdiv(channels, panel)
    stacked_kernel[(blocks * torch.Size(sides).numel(),)](
        _tiles(_aligned(x), images, depth),
        _tiles(weights, panel, depth),
        bias,
        *(_tiles(t if t is out else _aligned(t), images, panel) for t in outputs),
        *(flags, x.shape[1], channels),
        **geometry(x, out, filter, transposed),
        **options,
    )
    return out if out.shape[1] == channels else channels_last(out[:, :channels])
