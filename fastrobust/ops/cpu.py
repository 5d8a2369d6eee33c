"""Launches the C++ kernels of csrc/. They take float32, or some bfloat16, and leave the rest."""

import math
from functools import partial
from typing import Any

import torch  # Before the extension, so that both use torch's OpenMP runtime.
from torch import Tensor

from fastrobust.ops import memory
from fastrobust.ops.layers import Filter, Window, channels_last
from fastrobust.ops.sites import Sites, addresses

import _fastrobust_C as extension  # isort: skip

isa = extension.available()[0]

_LINE = 16  # Bits, and max-pools, are for channels that fill whole vectors on every build.
_STORED = torch.float32, torch.bfloat16


def _launch(kernel: Any, *args: Any) -> None:
    kernel(*args, torch.get_num_threads())


def _on_sites(name: str, *args: Any) -> None:
    isa.sites(name, *addresses(*args))


_sites = Sites(lambda name, *args: _launch(partial(_on_sites, name), *args))
warp, warp_gradient, flow_step = _sites.warp, _sites.warp_gradient, _sites.flow_step
corner_step, lattice_step, transport = _sites.corner_step, _sites.lattice_step, _sites.transport


def _floats(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if t is None else t.float().contiguous() for t in tensors]


def _ints(values: Tensor) -> Tensor:
    return values.int().contiguous()


def random_start(x: Tensor, norm: Tensor, eps: Tensor, keys: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return NotImplemented
    out = x.new_empty(len(norm), x.shape[1])
    _launch(
        isa.start, *_floats(x), _ints(norm), *_floats(eps), _ints(keys), out, len(out), *x.shape
    )
    return out


def topk(scores: Tensor, k: Tensor) -> Tensor:
    if scores.dtype != torch.float32:
        return NotImplemented
    out = scores.new_empty(len(scores))
    _launch(isa.topk, scores.contiguous(), _ints(k), out, *scores.shape)
    return out


def step(
    z: Tensor, x: Tensor, grad: Tensor, norm: Tensor, eps: Tensor, size: Tensor, k: Tensor
) -> tuple[Tensor, Tensor]:
    if z.dtype != torch.float32:
        return NotImplemented
    out, peak = z.new_empty(z.shape), z.new_empty(rows := z.shape[0])
    inputs = *_floats(x), _ints(norm), *_floats(eps, z, grad, size), _ints(k)
    _launch(isa.step, *inputs, out, peak, rows, *x.shape)
    return out, peak


def pair_ascent(h: Tensor) -> tuple[Tensor, Tensor]:
    if h.dtype != torch.float32:
        return NotImplemented
    distance, grad = h.new_empty(h.shape[1]), h.new_empty(h.shape)
    _launch(isa.pair, h.contiguous(), distance, grad, *h.shape[1:])
    return distance, grad


def log_odds_ascent(logits: Tensor, anchor: Tensor, sign: float) -> Tensor:
    if logits.dtype != torch.float32 or logits.numel() > 1 << 14:
        return NotImplemented
    out = logits.new_empty(logits.shape)
    _launch(isa.odds, logits.contiguous(), anchor.long().contiguous(), sign, out, *out.shape)
    return out


def to_plane(z: Tensor, normal: Tensor, gap: Tensor, code: int) -> tuple[Tensor, Tensor]:
    if z.dtype != torch.float32:
        return NotImplemented
    move, length = z.new_empty(z.shape), z.new_empty(len(z))
    _launch(isa.plane, *_floats(z, normal, gap), code, move, length, len(z), *normal.shape)
    return move, length


def _activation(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    order = torch.contiguous_format if len(shape) == 2 else torch.channels_last
    return memory.empty(*shape, dtype=dtype, memory_format=order)


def _output(
    out: Tensor,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    signs: Tensor | None = None,
    relu: bool = False,
) -> tuple:
    """The fields of csrc's Output."""
    addend = None if addend is None else channels_last(addend.type_as(out))
    if gate is None or gate.dtype == torch.uint8:
        return addend, None, gate, out, signs, relu
    return addend, channels_last(gate.to(out.dtype)), None, out, signs, relu


def sign_buffer(x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    if x.dtype not in _STORED or shape[1] % _LINE:
        return None
    return torch.empty(shape[0], math.prod(shape[1:]) // 8, dtype=torch.uint8, device="cpu")


def _pointwise(x: Tensor, factors: list[Tensor | None], to: tuple) -> Tensor:
    half, channels = x.dtype == torch.bfloat16, x.shape[1]
    _launch(isa.pointwise, half, channels_last(x), *factors, to, x.numel() // channels, channels)
    return to[3]


def pointwise(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
    signs: Tensor | None = None,
    reuse: bool = False,
) -> Tensor:
    if x.dtype not in _STORED:
        return NotImplemented
    out = channels_last(x) if reuse else _activation(x.shape, x.dtype)
    return _pointwise(x, _floats(scale, bias, None), _output(out, addend, gate, signs, relu))


def blend(first: Tensor, second: Tensor, factors: Tensor) -> Tensor:
    if first.dtype != torch.float32:
        return NotImplemented
    a, b, c = factors
    return _pointwise(first, _floats(a, c, b), _output(_activation(first.shape), second))


def moments(first: Tensor, second: Tensor, first_centre: Tensor, second_centre: Tensor) -> Tensor:
    if first.dtype != torch.float32:
        return NotImplemented
    out = first.new_empty(2, channels := first.shape[1], dtype=torch.float64)
    inputs = channels_last(first), channels_last(second), *_floats(first_centre, second_centre)
    _launch(isa.moments, *inputs, out, first.numel() // channels, channels)
    return out


def _layer(
    x: Tensor, shape: tuple[int, ...], kind: Filter | Window, transposed: bool, tile: int = 0
) -> tuple[Any, Any]:
    """csrc's Geometry and Sides, from `x` to an output of this shape."""
    layer = x.shape[1], shape[1], *kind.kernel, kind.stride[0], *kind.padding
    sides = (*x.shape[2:], *shape[2:]) or (1, 1, 1, 1)
    return extension.Geometry(*layer, transposed, tile), extension.Sides(len(x), *sides)


def pools(x: Tensor, window: Window) -> bool:
    even = window.stride[0] == window.stride[1] and math.prod(window.kernel) <= 256
    return even and x.dtype in _STORED and x.ndim == 4 and not x.shape[1] % _LINE


def _pool(x: Tensor, taps: Tensor, window: Window, transposed: bool, to: tuple) -> Tensor:
    layer = _layer(x, to[3].shape, window, transposed)
    _launch(isa.pool, x.dtype == torch.bfloat16, *layer, channels_last(x), taps, to)
    return to[3]


def max_pool(x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    if not pools(x, window):
        return NotImplemented
    out = _activation(window.output_shape(x), x.dtype)
    taps = torch.empty_like(out, dtype=torch.uint8)
    return _pool(x, taps, window, False, _output(out)), taps


def max_unpool(
    grad: Tensor,
    taps: Tensor,
    window: Window,
    size: tuple[int, ...],
    addend: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    if not pools(grad, window):
        return NotImplemented
    to = _output(_activation((*grad.shape[:2], *size), grad.dtype), addend, gate)
    return _pool(grad, channels_last(taps), window, True, to)


def _tile(x: Tensor, filter: Filter, transposed: bool) -> int:
    """The side of the Winograd tile that needs the fewest products, or 0 if none pays."""
    strided = filter.stride[0] > 1
    fits = (filter.stride[0], filter.padding) == (2, (1, 1)) if strided else max(filter.padding) < 3
    if filter.kernel != (3, 3) or not fits or x.shape[1] < _LINE:
        return 0
    # Tiles lie on the convolution's output, which is a transposed call's input.
    height, width = x.shape[2:] if transposed else filter.output_shape(x, None)[2:]

    def products(side: int, each: int) -> float:
        """Rows are multiplied six at a time, and transforming weights costs about three more."""
        tiles = len(x) * -(-height // side) * -(-width // side)
        return each * (tiles + -tiles % 6 + 3 * (side > 1)) * (1.25 if side > 1 else 1)

    each = {1: 9, 4: 81} if strided else {1: 9, 2: 16, 4: 36}
    side = min(each, key=lambda side: products(side, each[side]))
    return 0 if side == 1 else side


def conv_method(x: Tensor, filter: Filter) -> str | None:
    if x.dtype != torch.float32 or not filter.dense:
        return None
    return f"{'Winograd' if _tile(x, filter, False) else 'direct'} ({isa.name})"


def _prepare(x: Tensor, filter: Filter, size: tuple[int, ...] | None) -> tuple:
    """The output's shape, and the arguments that stay the same from call to call."""
    shape, transposed = filter.output_shape(x, size), size is not None
    geometry, sides = _layer(x, shape, filter, transposed, tile := _tile(x, filter, transposed))
    weights = filter.layout("given", lambda: _floats(filter.weight, filter.scale))

    def pack() -> Tensor | None:
        if not (count := isa.packed_size(geometry)):
            return None
        _launch(isa.pack, geometry, *weights, packed := memory.empty(count))
        return packed

    return shape, geometry, sides, *weights, filter.layout((isa.name, tile, transposed), pack)


def conv(
    x: Tensor,
    filter: Filter,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
    size: tuple[int, ...] | None = None,
    signs: Tensor | None = None,
) -> Tensor:
    if x.dtype != torch.float32 or not filter.dense:
        return NotImplemented
    shape, *fixed = filter.layout((isa, x.shape, size), lambda: _prepare(x, filter, size))
    to = _output(out := _activation(shape), addend, gate, signs, relu)
    _launch(isa.conv, *fixed, channels_last(x), *_floats(bias), to)
    return out


def weight_gradient(x: Tensor, grad: Tensor, filter: Filter) -> Tensor:
    if x.dtype != torch.float32 or not filter.dense or not (tile := _tile(x, filter, False)):
        return NotImplemented
    out, layer = x.new_empty(filter.weight.shape), _layer(x, grad.shape, filter, False, tile)
    _launch(isa.weight_gradient, *layer, channels_last(x), channels_last(grad), out)
    return out
