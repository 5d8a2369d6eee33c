"""A convolution in 16 bits whose patches are gathered as they are multiplied (an implicit GEMM)."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastrobust.kernels.epilogue import epilogue_arguments, finish, new_activation, read_bias
from fastrobust.kernels.taps import GEOMETRY, advance, axis, geometry
from fastrobust.ops.layers import Filter, channels_last


@triton.jit(do_not_specialize=["flags", *GEOMETRY])
def gathered_kernel(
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
    first_r, taps_y, top = axis(i, phase_y, kernel_h, pad_h, in_step, out_step, tap_step)
    first_s, taps_x, left = axis(j, phase_x, kernel_w, pad_w, in_step, out_step, tap_step)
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
        next_r, next_s, next_c = advance(next_r, next_s, next_c, taps_x, in_c, DEPTH)

    y = total + read_bias(bias, n, n < out_c, flags)[None, :]
    row, column = i * out_step + phase_y, j * out_step + phase_x
    at = (((image * out_h + row) * out_w + column) * out_c)[:, None] + n[None, :]
    real = ((image < batch) & (row < out_h) & (column < out_w))[:, None] & (n < out_c)[None, :]
    finish(y.to(out.dtype.element_ty), addend, gate, out, at, real, flags)


def gathered_options(in_c: int, out_c: int) -> dict[str, Any]:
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


def gathered(
    x: Tensor,
    filter: Filter,
    bias: Tensor | None,
    addend: Tensor | None,
    gate: Tensor | None,
    relu: bool,
    size: tuple[int, ...] | None,
) -> Tensor:
    out = new_activation(x, filter.output_shape(x, size))
    layer = geometry(x, out, filter, size is not None)
    phases, options = layer["out_step"], gathered_options(x.shape[1], out.shape[1])
    pixels = len(x) * triton.cdiv(layer["out_h"], phases) * triton.cdiv(layer["out_w"], phases)
    blocks = triton.cdiv(pixels, options["PIXELS"]) * triton.cdiv(out.shape[1], options["CHANNELS"])
    gathered_kernel[(blocks * phases**2,)](
        channels_last(x),
        filter.folded(x.dtype, transposed=size is not None),
        *epilogue_arguments(out, bias, addend, gate, relu),
        *(x.shape[1], out.shape[1]),
        **layer,
        **options,
    )
    return out
