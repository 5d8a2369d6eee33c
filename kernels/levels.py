"""The two thresholds of an l1 step, each found in a few sweeps of a row and without sorting.

Non-negative floats are ordered like their bits, so a bracket kept in bits always closes.
"""

import triton
import triton.language as tl

from fastrobust.kernels.sweep import read

_INFINITY = tl.constexpr(float("inf"))
_NEWTON_STEPS = tl.constexpr(16)


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _value(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def kth_magnitude(
    scores: tl.tensor, width: tl.tensor, k: tl.tensor, peak: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """No magnitude exceeds `peak`. Each guess takes the count to fall exponentially."""
    low, top, goal = tl.zeros((), tl.int32), _bits(peak), k - 0.5
    many, few = tl.maximum(width, k) + 0.0, 0.5
    while low < top:
        share = tl.clamp(tl.log(many / goal) / tl.log(many / few), 0.1, 0.9)
        guess = _value(low) + (_value(top) - _value(low)) * share
        level = _value(tl.maximum(tl.minimum(_bits(guess), top - 1), low))
        counts, below = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
        above = tl.full((BLOCK,), _INFINITY, tl.float32)
        first = 0
        while first < width:
            size = tl.abs(read(scores, first + tl.arange(0, BLOCK), width))
            counts += (size > level).to(tl.int32)
            below = tl.where(size <= level, tl.maximum(below, size), below)
            above = tl.where(size > level, tl.minimum(above, size), above)
            first += BLOCK
        count = tl.sum(counts)
        if count < k:
            top, few = _bits(tl.max(below)), count + 0.5
            low = tl.where(count == k - 1, top, low)
        else:
            low, many = _bits(tl.min(above)), count + 0.0
    return _value(top)


@triton.jit
def kept(z: tl.tensor, x: tl.tensor, level: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each offset's size once shrunk by `level` and capped by the box, and whether it is free."""
    rest, room = tl.abs(z - x) - level, tl.where(z > x, 1 - x, x)
    return tl.minimum(tl.maximum(rest, 0.0), room), (rest > 0) & (rest <= room)


@triton.jit
def shrinkage(
    z: tl.tensor,
    x: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    peak: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A level at which the `kept` offsets, none of them over `peak`, just fit in the l1 ball.

    Their length is piecewise linear in it. Newton's steps aim a rounding error inside the ball.
    """
    low, top = tl.zeros((), tl.int32), _bits(peak)
    probe, tries = low, 0
    while low < top:
        lengths, slopes = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        first = 0
        while first < width:
            i = first + tl.arange(0, BLOCK)
            size, free = kept(read(z, i, width), read(x, i, width), _value(probe))
            lengths += size
            slopes += free.to(tl.float32)
            first += BLOCK
        excess, slope = tl.sum(lengths) - eps, tl.sum(slopes)
        low, top = tl.where(excess <= 0, low, probe + 1), tl.where(excess <= 0, probe, top)
        low = tl.where((excess <= 0) & (excess >= -2.4e-7 * eps), top, low)
        guess = _value(probe) + (excess + 1.2e-7 * eps) / tl.maximum(slope, 1.0)
        inside = (slope > 0) & (_bits(guess) >= low - 1) & (_bits(guess) <= top)
        probe = _bits(tl.where(inside, guess, 0.5 * _value(low) + 0.5 * _value(top)))
        tries += 1
        probe = tl.where(tries < _NEWTON_STEPS, probe, low + (top - low) // 2)
        probe = tl.maximum(tl.minimum(probe, top - 1), low)
    return _value(top)
