"""The epilogue of `fastrobust.ops.layers`, and the kernel that applies it alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrobust.ops.layers import channels_last

_BIAS, ADDEND, GATE, _RELU, _SCALE = (tl.constexpr(1 << bit) for bit in range(5))


def epilogue_arguments(
    out: Tensor, bias: Tensor | None, addend: Tensor | None, gate: Tensor | None, relu: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    """The pointers and flags for `finish`.

    Flags are run-time values and absent tensors get a stand-in that is never read, so one
    compiled kernel serves every combination.
    """
    present = bias is not None, addend is not None, gate is not None, relu
    addend, gate = (out if t is None else channels_last(t.to(out.dtype)) for t in (addend, gate))
    flags = sum(int(flag) << bit for bit, flag in enumerate(present))
    return per_channel(bias, out), addend, gate, out, flags


def per_channel(values: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(4, dtype=torch.float32) if values is None else values.float().contiguous()


def new_activation(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


@triton.jit
def read_bias(
    bias: tl.tensor, channel: tl.tensor, inside: tl.tensor, flags: tl.tensor
) -> tl.tensor:
    return tl.load(bias + channel, mask=inside & ((flags & _BIAS) != 0), other=0.0)


@triton.jit
def rectified(y: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Comparisons, not tl.maximum, so that a NaN stays a NaN on every version of Triton."""
    return tl.where((y < 0) & ((flags & _RELU) != 0), 0.0, y)


@triton.jit
def finish(
    y: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    flags: tl.tensor,
) -> None:
    extra = tl.load(addend + at, mask=inside & ((flags & ADDEND) != 0), other=0.0)
    opening = tl.load(gate + at, mask=inside & ((flags & GATE) != 0), other=1.0)
    y = rectified(y.to(tl.float32) + extra.to(tl.float32), flags)
    tl.store(out + at, tl.where(opening.to(tl.float32) > 0, y, 0.0), mask=inside)


@triton.jit(do_not_specialize=["flags"])
def pointwise_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    flags: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, channel = at < count, at % channels
    y = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    y *= tl.load(scale + channel, mask=inside & ((flags & _SCALE) != 0), other=1.0)
    finish(y + read_bias(bias, channel, inside, flags), addend, gate, out, at, inside, flags)


MAX_ELEMENTS = 2**31 - 2**24  # Offsets are 32-bit, and the last block runs past the end.


def pointwise(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
    signs: None = None,
    reuse: bool = False,
) -> Tensor:
    if x.dtype == torch.float64 or x.numel() > MAX_ELEMENTS:
        return NotImplemented
    out, block = new_activation(x, x.shape), 2048
    *pointers, flags = epilogue_arguments(out, bias, addend, gate, relu)
    flags |= _SCALE.value * (scale is not None)
    pointwise_kernel[(triton.cdiv(x.numel(), block),)](
        channels_last(x), per_channel(scale, x), *pointers, flags, x.numel(), x.shape[1], block
    )
    return out
