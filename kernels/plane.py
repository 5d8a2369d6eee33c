"""The shortest move onto a hyperplane within the box."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrobust.kernels.sweep import (
    L1,
    L2,
    finite_or_zero,
    peak_and_length,
    read,
    row_options,
    row_start,
    sign,
)


@triton.jit
def _slope_and_room(
    z: tl.tensor, normal: tl.tensor, i: tl.tensor, width: tl.tensor, factor: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slope, at = finite_or_zero(read(normal, i, width)) * factor, read(z, i, width)
    return slope, tl.where(slope > 0, 1 - at, tl.where(slope < 0, at, 0.0))


@triton.jit
def _amount(
    gain: tl.tensor, room: tl.tensor, level: tl.tensor, share: tl.tensor, NORM: tl.constexpr
) -> tl.tensor:
    """In l1, pixels steeper than the level go all the way, and those at it a share of the way."""
    if NORM == L1:
        return tl.where(gain > level, room, tl.where(gain == level, room * share, 0.0))
    elif NORM == L2:
        return tl.minimum(gain * level, room)
    else:
        return tl.minimum(level, room)


@triton.jit
def _worth(
    z: tl.tensor,
    normal: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    level: tl.tensor,
    share: tl.tensor,
    NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((BLOCK,), tl.float32)
    first = 0
    while first < width:
        slope, room = _slope_and_room(z, normal, first + tl.arange(0, BLOCK), width, factor)
        total += tl.abs(slope) * _amount(tl.abs(slope), room, level, share, NORM)
        first += BLOCK
    return tl.sum(total)


@triton.jit(do_not_specialize=["normals"])
def plane_kernel(
    z: tl.tensor,
    normal: tl.tensor,
    gaps: tl.tensor,
    move: tl.tensor,
    lengths: tl.tensor,
    normals: tl.tensor,
    width: tl.tensor,
    NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    z += row_start(row, width)
    move += row_start(row, width)
    normal += row_start(row % normals, width)
    peak, _ = peak_and_length(normal, width, BLOCK)
    gap, unit = tl.load(gaps + row), 1 / tl.maximum(peak, 2e-38)
    factor, need = tl.where(gap < 0, -unit, unit), tl.abs(gap) * unit

    # Non-negative floats are ordered like their bits, so 31 halvings find the least level exactly.
    low = tl.zeros((), tl.int32)
    top = low + 0x71800000
    while low < top:
        middle = low + (top - low) // 2
        level = middle.to(tl.float32, bitcast=True)
        worth = _worth(z, normal, width, factor, level, 0.0, NORM, BLOCK)
        holds = worth <= need if NORM == L1 else worth >= need
        low, top = tl.where(holds, low, middle + 1), tl.where(holds, middle, top)
    level, share = top.to(tl.float32, bitcast=True), 0.0
    if NORM == L1:
        above = _worth(z, normal, width, factor, level, 0.0, NORM, BLOCK)
        tied = _worth(z, normal, width, factor, level, 1.0, NORM, BLOCK) - above
        share = tl.minimum((need - above) / tl.where(tied > 0, tied, 1.0), 1.0)

    total = tl.zeros((BLOCK,), tl.float32)
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        slope, room = _slope_and_room(z, normal, i, width, factor)
        amount = _amount(tl.abs(slope), room, level, share, NORM)
        tl.store(move + i, amount * sign(slope), mask=i < width)
        if NORM == L1:
            total += amount
        elif NORM == L2:
            total += amount * amount
        else:
            total = tl.maximum(total, amount)
        first += BLOCK
    if NORM == L1:
        tl.store(lengths + row, tl.sum(total))
    elif NORM == L2:
        tl.store(lengths + row, tl.sqrt_rn(tl.sum(total)))
    else:
        tl.store(lengths + row, tl.max(total))


def to_plane(z: Tensor, normal: Tensor, gap: Tensor, code: int) -> tuple[Tensor, Tensor]:
    if z.dtype != torch.float32:
        return NotImplemented
    move, length = z.new_empty(z.shape), z.new_empty(len(z))
    inputs = (t.contiguous() for t in (z, normal, gap))
    plane_kernel[(len(z),)](*inputs, move, length, *normal.shape, code, **row_options(z.shape[1]))
    return move, length
