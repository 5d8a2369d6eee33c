"""The start of a cross-entropy search's backward pass, in one launch instead of a dozen."""

import triton
import triton.language as tl
from torch import Tensor

from fastrobust.ops import rows

_FLAT, _SHARP = tl.constexpr(rows.FLAT_SPREAD), tl.constexpr(rows.SHARP_SPREAD)
_INFINITY = tl.constexpr(float("inf"))
_MOST_CLASSES = 1 << 12


@triton.jit
def odds_kernel(
    logits: tl.tensor,
    anchor: tl.tensor,
    out: tl.tensor,
    sign: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, own = column < width, column == tl.load(anchor + row)
    z = tl.load(logits + row * width + column, mask=inside, other=-_INFINITY)
    known = inside & (z == z)
    spread = tl.max(tl.where(known, z, -_INFINITY)) - tl.min(tl.where(known, z, _INFINITY))
    flat = (spread < _FLAT) & (tl.sum(known.to(tl.int32)) == width)
    gain = tl.where(flat, _SHARP / tl.maximum(spread, 1e-30), 1.0)
    rivals = tl.where(own, -_INFINITY, z)
    odds = tl.exp((rivals - tl.max(tl.where(known, rivals, -_INFINITY))) * gain)
    tl.store(out + row * width + column, sign * tl.where(own, -1.0, odds / tl.sum(odds)), inside)


def log_odds_ascent(logits: Tensor, anchor: Tensor, sign: float) -> Tensor:
    if logits.element_size() != 4 or (width := logits.shape[1]) > _MOST_CLASSES:
        return NotImplemented
    out, inputs = logits.new_empty(logits.shape), (logits.contiguous(), anchor.contiguous())
    odds_kernel[(len(logits),)](*inputs, out, sign, width, triton.next_power_of_2(width))
    return out
