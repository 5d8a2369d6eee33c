"""The random start, on the generator of `fastrobust.ops.noise`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastrobust.kernels.sweep import L2, LINF, box, read, row_options, row_start, sign


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def _uniform(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    low, high = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    bits = _mix(_mix(counter.to(tl.uint32) + low) ^ high)
    return ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def _noise(key: tl.tensor, i: tl.tensor, norm: tl.tensor) -> tl.tensor:
    first = _uniform(key, 2 * i)
    if norm == LINF:
        value = 2 * first - 1
    else:
        exponential, side = -tl.log(first), _uniform(key, 2 * i + 1) - 0.5
        if norm == L2:
            value = tl.sqrt(2 * exponential) * tl.sin(3.14159265 * side)
        else:
            value = exponential * sign(side)
    return value


@triton.jit(do_not_specialize=["images"])
def start_kernel(
    x: tl.tensor,
    norms: tl.tensor,
    radii: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    images: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    x += row_start(row % images, width)
    out += row_start(row, width)
    norm, eps, key = tl.load(norms + row), tl.load(radii + row), keys + 2 * row
    if norm != LINF:
        # Drawing the noise twice is cheaper than storing it.
        total = tl.zeros((BLOCK,), tl.float32)
        first = 0
        while first < width:
            i = first + tl.arange(0, BLOCK)
            v = tl.where(i < width, _noise(key, i, norm), 0.0)
            total += tl.where(norm == L2, v * v, tl.abs(v))
            first += BLOCK
        length = tl.sum(total)
        eps = tl.div_rn(eps, tl.where(norm == L2, tl.sqrt_rn(length), length))
    first = 0
    while first < width:
        i = first + tl.arange(0, BLOCK)
        tl.store(out + i, box(read(x, i, width) + eps * _noise(key, i, norm)), mask=i < width)
        first += BLOCK


def random_start(x: Tensor, norm: Tensor, eps: Tensor, keys: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return NotImplemented
    out = x.new_empty(len(norm), x.shape[1])
    inputs = (t.contiguous() for t in (x, norm, eps, keys))
    start_kernel[(len(out),)](*inputs, out, *x.shape, **row_options(x.shape[1]))
    return out
