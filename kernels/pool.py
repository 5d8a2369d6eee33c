"""Max-pools that keep a byte for each maximum, and their input gradient without atomics."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrobust.kernels.epilogue import MAX_ELEMENTS, epilogue_arguments, finish, new_activation
from fastrobust.ops.layers import Window, channels_last

_RUN, _RUNS = tl.constexpr(16), tl.constexpr(64)  # A program takes so many runs of channels.
_GEOMETRY = ["runs", "in_h", "in_w", "out_h", "out_w", "pad_h", "pad_w"]


@triton.jit
def _places(
    runs: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, ...]:
    """This program's offsets, and for each run its image, row, column and channels."""
    run = tl.program_id(0) * _RUNS + tl.arange(0, _RUNS)[:, None]
    within, pixel = tl.arange(0, _RUN)[None, :], run // (channels // _RUN)
    image, row, column = pixel // (height * width), pixel // width % height, pixel % width
    channel = run % (channels // _RUN) * _RUN + within
    return run * _RUN + within, run < runs, image, row, column, channel


@triton.jit(do_not_specialize=_GEOMETRY)
def pool_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    runs: tl.tensor,
    in_h: tl.tensor,
    in_w: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    pad_h: tl.tensor,
    pad_w: tl.tensor,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    at, real, image, row, column, channel = _places(runs, channels, out_h, out_w)
    best = tl.full((_RUNS, _RUN), float("-inf"), tl.float32)
    chosen = tl.full((_RUNS, _RUN), -1, tl.int32)
    for tap in tl.static_range(HIGH * WIDE):
        i, j = row * STRIDE - pad_h + tap // WIDE, column * STRIDE - pad_w + tap % WIDE
        inside = real & (i >= 0) & (i < in_h) & (j >= 0) & (j < in_w)
        source = x + ((image * in_h + i) * in_w + j) * channels + channel
        value = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        wins = inside & ((value > best) | (value != value) | (chosen < 0))
        best, chosen = tl.where(wins, value, best), tl.where(wins, tap, chosen)
    tl.store(out + at, best, mask=real)
    tl.store(taps + at, chosen, mask=real)


@triton.jit(do_not_specialize=["flags", *_GEOMETRY])
def unpool_kernel(
    grad: tl.tensor,
    taps: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    flags: tl.tensor,
    channels: tl.tensor,
    runs: tl.tensor,
    in_h: tl.tensor,
    in_w: tl.tensor,
    out_h: tl.tensor,
    out_w: tl.tensor,
    pad_h: tl.tensor,
    pad_w: tl.tensor,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """Each pixel asks the windows that cover it whether it was their maximum."""
    at, real, image, row, column, channel = _places(runs, channels, out_h, out_w)
    total = tl.zeros((_RUNS, _RUN), tl.float32)
    for up in tl.static_range((HIGH + STRIDE - 1) // STRIDE):
        for back in tl.static_range((WIDE + STRIDE - 1) // STRIDE):
            i, j = (row + pad_h) // STRIDE - up, (column + pad_w) // STRIDE - back
            r, s = row + pad_h - i * STRIDE, column + pad_w - j * STRIDE
            inside = real & (i >= 0) & (i < in_h) & (j >= 0) & (j < in_w) & (r < HIGH) & (s < WIDE)
            source = ((image * in_h + i) * in_w + j) * channels + channel
            won = tl.load(taps + source, mask=inside, other=0).to(tl.int32) == r * WIDE + s
            value = tl.load(grad + source, mask=inside, other=0.0).to(tl.float32)
            total += tl.where(won, value, 0.0)
    finish(total, addend, gate, out, at, real, flags)


def pools(x: Tensor, window: Window) -> bool:
    even = window.stride[0] == window.stride[1] and math.prod(window.kernel) <= 16
    return even and x.dtype != torch.float64 and x.ndim == 4 and not x.shape[1] % _RUN.value


def _launch(
    kernel: triton.JITFunction, x: Tensor, out: Tensor, window: Window, *args: object
) -> None:
    runs = out.numel() // _RUN.value
    geometry = *x.shape[2:], *out.shape[2:], *window.padding, *window.kernel, window.stride[0]
    kernel[(triton.cdiv(runs, _RUNS.value),)](channels_last(x), *args, x.shape[1], runs, *geometry)


def max_pool(x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    shape = window.output_shape(x)
    if not pools(x, window) or max(x.numel(), math.prod(shape)) > MAX_ELEMENTS:
        return NotImplemented
    taps = torch.empty_like(out := new_activation(x, shape), dtype=torch.uint8)
    _launch(pool_kernel, x, out, window, taps, out)
    return out, taps


def max_unpool(
    grad: Tensor,
    taps: Tensor,
    window: Window,
    size: tuple[int, ...],
    addend: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    shape = (*grad.shape[:2], *size)
    if not pools(grad, window) or max(grad.numel(), math.prod(shape)) > MAX_ELEMENTS:
        return NotImplemented
    _, *epilogue = epilogue_arguments(out := new_activation(grad, shape), None, addend, gate, False)
    _launch(unpool_kernel, grad, out, window, channels_last(taps), *epilogue)
    return out
