"""Launches the C++ kernels of csrc/. They take float32, and leave other dtypes to the twins."""

from functools import partial
from typing import Any

import torch  # Before the extension, so that both use torch's OpenMP runtime.
from torch import Tensor

from fastrobust.ops import memory
from fastrobust.ops.layers import Filter, channels_last
from fastrobust.ops.sites import Sites, addresses

import _fastrobust_C as extension  # isort: skip

isa = extension.available()[0]

# Below this many tiles, reading Winograd's four times larger weights costs more than it saves.
_MIN_WINOGRAD_TILES = 12


def _launch(kernel: Any, *args: Any) -> None:
    """Pass tensors by address. `args` keeps them alive until the kernel returns."""
    kernel(*addresses(*args), torch.get_num_threads())


_sites = Sites(lambda name, *args: _launch(partial(isa.sites, name), *args))
warp, warp_gradient, flow_step = _sites.warp, _sites.warp_gradient, _sites.flow_step
corner_step, lattice_step, transport = _sites.corner_step, _sites.lattice_step, _sites.transport


def _floats(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if t is None else t.float().contiguous() for t in tensors]


def _ints(values: Tensor) -> Tensor:
    return values.int().contiguous()


def _activations(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if t is None else channels_last(t.float()) for t in tensors]


def _new_activation(shape: tuple[int, ...]) -> Tensor:
    return memory.empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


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
    out, peak = z.new_empty(z.shape), z.new_empty(len(z))
    inputs = *_floats(x), _ints(norm), *_floats(eps, z, grad, size), _ints(k)
    _launch(isa.step, *inputs, out, peak, len(z), *x.shape)
    return out, peak


def pair_ascent(h: Tensor) -> tuple[Tensor, Tensor]:
    if h.dtype != torch.float32:
        return NotImplemented
    distance, grad = h.new_empty(h.shape[1]), h.new_empty(h.shape)
    _launch(isa.pair, h.contiguous(), distance, grad, *h.shape[1:])
    return distance, grad


def to_plane(z: Tensor, normal: Tensor, gap: Tensor, code: int) -> tuple[Tensor, Tensor]:
    if z.dtype != torch.float32:
        return NotImplemented
    move, length = z.new_empty(z.shape), z.new_empty(len(z))
    _launch(isa.plane, *_floats(z, normal, gap), code, move, length, len(z), *normal.shape)
    return move, length


def pointwise(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    if x.dtype != torch.float32:
        return NotImplemented
    out, channels = _new_activation(x.shape), x.shape[1]
    inputs = channels_last(x), *_floats(scale, bias), *_activations(addend, gate)
    _launch(isa.pointwise, *inputs, out, relu, x.numel() // channels, channels)
    return out


def conv_method(x: Tensor, filter: Filter, transposed: bool = False) -> str | None:
    if x.dtype != torch.float32 or not filter.dense:
        return None
    stride = filter.stride[0]
    has_scheme = (
        max(filter.padding) <= 2 if stride == 1 else (stride, filter.padding) == (2, (1, 1))
    )
    if filter.kernel == (3, 3) and has_scheme:
        # Tiles are 4 x 4 on the convolution's output, which is a transposed call's input.
        height, width = x.shape[2:] if transposed else filter.output_shape(x, None)[2:]
        tiles = len(x) * -(-height // 4) * -(-width // 4)
        # A strided tile saves less, so it must be nearly full.
        fill = len(x) * height * width / (16 * tiles)
        if (
            x.shape[1] >= 16
            and fill > (0.4 if stride == 1 else 0.75)
            and tiles >= _MIN_WINOGRAD_TILES
        ):
            return f"Winograd ({isa.name})"
    return f"direct ({isa.name})"


def conv(
    x: Tensor,
    filter: Filter,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
    size: tuple[int, ...] | None = None,
) -> Tensor:
    method = conv_method(x, filter, size is not None)
    if method is None:
        return NotImplemented
    out = _new_activation(filter.output_shape(x, size))
    transposed, winograd = size is not None, method.startswith("Winograd")
    layer = x.shape[1], out.shape[1], *filter.kernel, filter.stride[0], *filter.padding
    geometry = extension.Geometry(*layer, transposed, winograd)

    def pack() -> Tensor:
        packed = memory.empty(isa.packed_size(geometry))
        _launch(isa.pack, geometry, *_floats(filter.weight, filter.scale), packed)
        return packed

    packed = filter.layout((method, transposed), pack)
    inputs = channels_last(x), packed, *_floats(bias), *_activations(addend, gate)
    sides = (*x.shape[2:], *out.shape[2:]) or (1, 1, 1, 1)
    _launch(isa.conv, geometry, *inputs, out, relu, len(x), *sides)
    return out
