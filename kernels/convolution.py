"""A convolution and its input gradient in 16 bits, as a matrix product with a fused epilogue.

Patches are gathered as they are multiplied (an implicit GEMM). The input gradient of a strided
convolution is split into phases: the pixels whose coordinates are equal modulo the stride all use
the same few taps. The geometry is passed at run time, so a few compiled kernels serve a network.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrobust.kernels.epilogue import (
    MAX_ELEMENTS,
    epilogue_arguments,
    finish,
    new_activation,
    read_bias,
)
from fastrobust.ops.layers import Filter, channels_last

_GEOMETRY = ["batch", "in_h", "in_w", "out_h", "out_w", "kernel_h", "kernel_w", "pad_h", "pad_w"]


@triton.jit(do_not_specialize=["flags", *_GEOMETRY, "in_step", "out_step", "tap_step"])
def conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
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
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    THIN: tl.constexpr,
) -> None:
    """One program computes PIXELS x CHANNELS outputs of one phase, DEPTH products at a time.

    DEPTH divides the input channels, unless THIN: then a slice spans several taps.
    """
    # Neighbouring programs read the same inputs, which are then still in cache.
    panels, phases = tl.cdiv(out_c, CHANNELS), out_step * out_step
    program = tl.program_id(0)
    n = program % panels * CHANNELS + tl.arange(0, CHANNELS)
    phase_y, phase_x = program // panels % phases // out_step, program // panels % out_step
    m = program // (panels * phases) * PIXELS + tl.arange(0, PIXELS)

    high, wide = tl.cdiv(out_h, out_step), tl.cdiv(out_w, out_step)
    image, i, j = m // (high * wide), m // wide % high, m % wide
    first_r, first_s = (phase_y + pad_h) % out_step, (phase_x + pad_w) % out_step
    taps_y, taps_x = tl.cdiv(kernel_h - first_r, out_step), tl.cdiv(kernel_w - first_s, out_step)
    top = i * in_step - (phase_y + pad_h) // out_step * tap_step
    left = j * in_step - (phase_x + pad_w) // out_step * tap_step
    patches = ((image * in_h + top) * in_w + left) * in_c
    top = tl.where(image < batch, top, -(1 << 20))
    filters = (tl.minimum(n, out_c - 1) * kernel_h * kernel_w + first_r * kernel_w + first_s) * in_c

    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    k = tl.arange(0, DEPTH)[None, :]
    next_r, next_s, next_c = 0, 0, 0
    for part in range(tl.cdiv(taps_y * taps_x * in_c, DEPTH)):
        if THIN:
            tap, c = (part * DEPTH + k) // in_c, (part * DEPTH + k) % in_c
            r, s = tap // taps_x, tap % taps_x
        else:
            r, s, c = next_r, next_s, tl.multiple_of(next_c, DEPTH) + k
        # As unsigned numbers, negative coordinates are too large.
        inside = (top[:, None] + r * tap_step).to(tl.uint32) < in_h.to(tl.uint32)
        inside &= (left[:, None] + s * tap_step).to(tl.uint32) < in_w.to(tl.uint32)
        taps = weight + (r * kernel_w + s) * out_step * in_c + (filters[:, None] + c)
        if THIN:
            inside &= r < taps_y
            b = tl.load(taps, mask=r < taps_y, other=0.0)
        else:
            b = tl.load(taps)
        a = tl.load(
            x + (r * in_w + s) * tap_step * in_c + (patches[:, None] + c), mask=inside, other=0.0
        )
        total = tl.dot(a, b.T, total)
        tap_done = next_c + DEPTH >= in_c
        row_done = tap_done & (next_s + 1 >= taps_x)
        next_c = tl.where(tap_done, 0, next_c + DEPTH)
        next_s = tl.where(row_done, 0, next_s + tap_done.to(tl.int32))
        next_r += row_done.to(tl.int32)

    y = total + read_bias(bias, n, n < out_c, flags)[None, :]
    row, column = i * out_step + phase_y, j * out_step + phase_x
    at = (((image * out_h + row) * out_w + column) * out_c)[:, None] + n[None, :]
    real = ((image < batch) & (row < out_h) & (column < out_w))[:, None] & (n < out_c)[None, :]
    finish(y.to(out.dtype.element_ty), addend, gate, out, at, real, flags)


def conv_options(in_c: int, out_c: int) -> dict[str, Any]:
    """Block sizes from the shape alone, so that a run repeats exactly."""
    depth = next((d for d in (64, 32, 16) if in_c % d == 0), 32)
    channels = min(max(triton.next_power_of_2(out_c), 16), 128)
    return {
        "PIXELS": 128,
        "CHANNELS": channels,
        "DEPTH": depth,
        "THIN": in_c % depth != 0,
        "num_warps": 8 if channels == 128 else 4,
        "num_stages": 3,
    }


def conv_method(x: Tensor, filter: Filter) -> str | None:
    aligned_or_thin = x.shape[1] % 16 == 0 or x.shape[1] < 16
    return "Triton" if x.element_size() == 2 and filter.dense and aligned_or_thin else None


def conv(
    x: Tensor,
    filter: Filter,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
    size: tuple[int, ...] | None = None,
    signs: None = None,
) -> Tensor:
    shape = torch.Size(filter.output_shape(x, size))
    if conv_method(x, filter) is None or max(x.numel(), shape.numel()) > MAX_ELEMENTS:
        return NotImplemented
    out, stride = new_activation(x, shape), filter.stride[0]
    in_step, out_step, tap_step = (stride, 1, 1) if size is None else (1, stride, -1)
    sides = (*x.shape[2:], *shape[2:]) or (1, 1, 1, 1)
    pixels = len(x) * triton.cdiv(sides[2], out_step) * triton.cdiv(sides[3], out_step)
    options = conv_options(x.shape[1], shape[1])
    blocks = triton.cdiv(pixels, options["PIXELS"]) * triton.cdiv(shape[1], options["CHANNELS"])
    conv_kernel[(blocks * out_step**2,)](
        channels_last(x),
        filter.folded(x.dtype, transposed=size is not None),
        *epilogue_arguments(out, bias, addend, gate, relu),
        *(x.shape[1], shape[1], len(x), *sides, *filter.kernel, *filter.padding),
        *(in_step, out_step, tap_step),
        **options,
    )
    return out
