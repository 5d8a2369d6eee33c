"""Steps, projections and selections. A row's intermediate values wait in its output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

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
def _weigh(want: tl.tensor, room: tl.tensor, bits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    level = bits.to(tl.float32, bitcast=True)
    if COUNT:
        return tl.where(want > level, 1.0, 0.0)
    else:
        return tl.minimum(tl.maximum(want - level, 0.0), room)


@triton.jit
def _want_and_room(z: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.abs(z - x), tl.where(z > x, 1 - x, x)


@triton.jit
def _smallest(
    z: tl.tensor,
    x: tl.tensor,
    width: tl.tensor,
    budget: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The smallest level at which the row's total weight is within `budget`.

    The weight is the number of magnitudes above the level if COUNT, and otherwise the l1 length
    of the offsets once they are shrunk by the level and capped by the box. Non-negative floats
    are ordered like their bits, so 16 sweeps that each try three levels find it exactly.
    """
    low = tl.zeros((), tl.int32)
    top = low + 0x7F800000
    while low < top:
        quarter = (top - low) // 4
        b = low + (top - low) // 2
        a, c = low + quarter, b + quarter
        at_a = tl.zeros((BLOCK,), tl.float32)
        at_b = tl.zeros((BLOCK,), tl.float32)
        at_c = tl.zeros((BLOCK,), tl.float32)
        first = 0
        while first < width:
            i = first + tl.arange(0, BLOCK)
            if COUNT:
                want, room = tl.abs(read(z, i, width)), 0.0
            else:
                want, room = _want_and_room(read(z, i, width), read(x, i, width))
            at_a += _weigh(want, room, a, COUNT)
            at_b += _weigh(want, room, b, COUNT)
            at_c += _weigh(want, room, c, COUNT)
            first += BLOCK
        fits_a = tl.sum(at_a) <= budget
        fits_b = tl.sum(at_b) <= budget
        fits_c = tl.sum(at_c) <= budget
        low = tl.where(fits_a, low, tl.where(fits_b, a + 1, tl.where(fits_c, b + 1, c + 1)))
        top = tl.where(fits_a, a, tl.where(fits_b, b, tl.where(fits_c, c, top)))
    return top.to(tl.float32, bitcast=True)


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
    threshold = 0.0
    if size != 0:
        threshold = _smallest(out, out, width, (k - 1).to(tl.float32), True, BLOCK)
    chosen = tl.zeros((BLOCK,), tl.float32)
    first = 0
    while first < width:
        free = tl.abs(read(out, first + tl.arange(0, BLOCK), width))
        chosen += tl.where((free > 0) & (free >= threshold), 1.0, 0.0)
        first += BLOCK
    share = tl.div_rn(size, tl.maximum(tl.sum(chosen), 1.0))
    tl.debug_barrier()
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        g = finite_or_zero(read(grad, i, width))
        push = tl.where(tl.abs(g) >= threshold, share * sign(g), 0.0)
        tl.store(out + i, read(z, i, width) + push, mask=i < width)
        first += BLOCK
    tl.debug_barrier()
    shrink = _smallest(out, x, width, eps, False, BLOCK).to(tl.int32, bitcast=True)
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        moved, centre = read(out, i, width), read(x, i, width)
        want, room = _want_and_room(moved, centre)
        kept = _weigh(want, room, shrink, False)
        tl.store(out + i, box(centre + sign(moved - centre) * kept), mask=i < width)
        first += BLOCK
    return tl.max(peak)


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
    above = (tl.load(counts + row) - 1).to(tl.float32)
    tl.store(out + row, _smallest(scores, scores, width, above, True, BLOCK))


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
