"""What the row kernels share. One program owns a row and sweeps it in chunks of BLOCK."""

from typing import Any

import triton
import triton.language as tl

LINF = tl.constexpr(0)
L1 = tl.constexpr(1)
L2 = tl.constexpr(2)


def row_options(width: int) -> dict[str, Any]:
    """Every thread gets four elements or more of a chunk, so no two threads share one."""
    block = min(max(triton.next_power_of_2(width), 128), 4096)
    return {"BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


@triton.jit
def row_start(row: tl.tensor, width: tl.tensor) -> tl.tensor:
    """In 64 bits, since 14,267 rows of 150,528 overflow 32."""
    return row.to(tl.int64) * width


@triton.jit
def read(row: tl.tensor, i: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(row + i, mask=i < width, other=0.0)


@triton.jit
def sign(v: tl.tensor) -> tl.tensor:
    return tl.where(v > 0, 1.0, tl.where(v < 0, -1.0, 0.0))


@triton.jit
def box(v: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(v, 0.0), 1.0)


@triton.jit
def finite_or_zero(v: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(v) < float("inf"), v, 0.0)


@triton.jit
def peak_and_length(
    v: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row's largest finite magnitude, and its l2 length, in doubles to keep tiny squares."""
    peak = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float64)
    first = 0
    while first < width:
        value = finite_or_zero(read(v, first + tl.arange(0, BLOCK), width))
        peak = tl.maximum(peak, tl.abs(value))
        squares += value.to(tl.float64) * value.to(tl.float64)
        first += BLOCK
    return tl.max(peak), tl.sqrt(tl.sum(squares))
