"""Steps, projections and selections. A row's intermediate values wait in its output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrobust.kernels.levels import kept, kth_magnitude, shrinkage
from fastrobust.kernels.sweep import (
    L2,
    LINF,
    box,
    finite_or_zero,
    peak_and_length,
    read,
    row_options,
    row_start,
    sign,
)


@triton.jit
def _step_linf(
    z: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    peak = tl.zeros((BLOCK,), tl.float32)
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        centre, g = read(x, i, width), finite_or_zero(read(grad, i, width))
        moved = read(z, i, width) + size * sign(g)
        moved = tl.minimum(tl.maximum(moved, centre - eps), centre + eps)
        tl.store(out + i, box(moved), mask=i < width)
        peak = tl.maximum(peak, tl.abs(g))
        first += BLOCK
    return tl.max(peak)


@triton.jit
def _step_l2(
    z: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    peak, slope = peak_and_length(grad, width, BLOCK)
    stride = size / tl.where(slope > 0, slope, 1.0)
    squares = tl.zeros((BLOCK,), tl.float32)
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        move = (finite_or_zero(read(grad, i, width)) * stride).to(tl.float32)
        offset = read(z, i, width) + move - read(x, i, width)
        tl.store(out + i, offset, mask=i < width)
        squares += offset * offset
        first += BLOCK
    length = tl.sqrt_rn(tl.sum(squares))
    factor = tl.div_rn(tl.where(length > eps, eps, 1.0), tl.where(length > eps, length, 1.0))
    tl.debug_barrier()
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        tl.store(out + i, box(read(x, i, width) + factor * read(out, i, width)), mask=i < width)
        first += BLOCK
    return peak


@triton.jit
def _step_l1(
    z: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    size: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    peak = tl.zeros((BLOCK,), tl.float32)
    first = 0
    while first < width:  # The gradient of the pixels that are free to follow it.
        i = first + tl.arange(0, BLOCK)
        at, g = read(z, i, width), finite_or_zero(read(grad, i, width))
        tl.store(out + i, tl.where(tl.where(g > 0, at < 1, at > 0), g, 0.0), mask=i < width)
        peak = tl.maximum(peak, tl.abs(g))
        first += BLOCK
    tl.debug_barrier()
    steepest, threshold = tl.max(peak), 0.0
    if size != 0:
        threshold = kth_magnitude(out, width, k, steepest, BLOCK)
    chosen = tl.zeros((BLOCK,), tl.float32)
    first = 0
    while first < width:
        free = tl.abs(read(out, first + tl.arange(0, BLOCK), width))
        chosen += tl.where((free > 0) & (free >= threshold), 1.0, 0.0)
        first += BLOCK
    share = tl.div_rn(size, tl.maximum(tl.sum(chosen), 1.0))
    tl.debug_barrier()
    far = tl.zeros((BLOCK,), tl.float32)
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        g = finite_or_zero(read(grad, i, width))
        moved = read(z, i, width) + tl.where(tl.abs(g) >= threshold, share * sign(g), 0.0)
        tl.store(out + i, moved, mask=i < width)
        far = tl.maximum(far, tl.abs(moved - read(x, i, width)))
        first += BLOCK
    tl.debug_barrier()
    shrink = shrinkage(out, x, width, eps, tl.max(far), BLOCK)
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        moved, centre = read(out, i, width), read(x, i, width)
        offset = sign(moved - centre) * kept(moved, centre, shrink)[0]
        tl.store(out + i, box(centre + offset), mask=i < width)
        first += BLOCK
    return steepest


@triton.jit(do_not_specialize=["images", "norms", "radii", "sizes", "counts"])
def step_kernel(
    z: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    norms: tl.tensor,
    radii: tl.tensor,
    sizes: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    images: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    at = row_start(row, width)
    x += row_start(row % images, width)
    norm, eps, size = tl.load(norms + row), tl.load(radii + row), tl.load(sizes + row)
    if norm == LINF:
        peak = _step_linf(z + at, x, grad + at, out + at, eps, size, width, BLOCK)
    elif norm == L2:
        peak = _step_l2(z + at, x, grad + at, out + at, eps, size, width, BLOCK)
    else:
        k = tl.load(counts + row)
        peak = _step_l1(z + at, x, grad + at, out + at, eps, size, k, width, BLOCK)
    tl.store(peaks + row, peak)


@triton.jit
def topk_kernel(
    scores: tl.tensor, counts: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    scores += row_start(row, width)
    peak = tl.full((), float("inf"), tl.float32)
    tl.store(out + row, kth_magnitude(scores, width, tl.load(counts + row), peak, BLOCK))


@triton.jit
def pair_kernel(
    h: tl.tensor, distances: tl.tensor, grad: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    one, other = row_start(row, width), row_start(row + tl.num_programs(0), width)
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        gap = finite_or_zero(read(h + one, i, width) - read(h + other, i, width))
        tl.store(grad + one + i, gap, mask=i < width)
        first += BLOCK
    tl.debug_barrier()
    _, length = peak_and_length(grad + one, width, BLOCK)
    tl.store(distances + row, length.to(tl.float32))
    inverse = 1 / tl.where(length > 0, length, 1.0)
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        up = (read(grad + one, i, width) * inverse).to(tl.float32)
        up += tl.where(i == 0, tl.where(length == 0, 1.0, 0.0), 0.0)
        tl.store(grad + one + i, up, mask=i < width)
        tl.store(grad + other + i, -up, mask=i < width)
        first += BLOCK


def step(
    z: Tensor, x: Tensor, grad: Tensor, norm: Tensor, eps: Tensor, size: Tensor, k: Tensor
) -> tuple[Tensor, Tensor]:
    if z.dtype != torch.float32:
        return NotImplemented
    out, peak = z.new_empty(z.shape), z.new_empty(len(z))
    inputs = (t.contiguous() for t in (z, x, grad, norm, eps, size, k))
    step_kernel[(len(z),)](*inputs, out, peak, *x.shape, **row_options(x.shape[1]))
    return out, peak


def topk(scores: Tensor, k: Tensor) -> Tensor:
    if scores.dtype != torch.float32:
        return NotImplemented
    out, width = scores.new_empty(len(scores)), scores.shape[1]
    topk_kernel[(len(out),)](scores.contiguous(), k.contiguous(), out, width, **row_options(width))
    return out


def pair_ascent(h: Tensor) -> tuple[Tensor, Tensor]:
    if h.dtype != torch.float32:
        return NotImplemented
    distance, grad, width = h.new_empty(h.shape[1]), h.new_empty(h.shape), h.shape[2]
    pair_kernel[(len(distance),)](h.contiguous(), distance, grad, width, **row_options(width))
    return distance, grad
