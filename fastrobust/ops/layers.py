"""The fused operations of a network pass, with their twins.

Activations are (N, C, H, W) in channels-last order, or (N, C). The operations end with the same
epilogue: add `addend`, zero the entries where `gate` is not positive, and apply ReLU if asked.
A forward pass uses it for a residual and its ReLU. A backward pass uses it to add the gradient
that came by the residual, and to apply the mask of the ReLU whose output is `gate`.

On a CPU a forward pass also fills `signs` with a bit for each output, set where it is positive.
Those may stand for it as a `gate`, so that a search keeps no activations.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.ops.backend import Fused, fast_module

Pair = tuple[int, int]


def channels_last(x: Tensor) -> Tensor:
    if x.ndim == 4:
        return x.contiguous(memory_format=torch.channels_last)
    return x.contiguous()


def _sides(x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> tuple[int, ...]:
    axes = zip(x.shape[2:], kernel, stride, padding, strict=False)
    return tuple((n + 2 * p - k) // s + 1 for n, k, s, p in axes)


def sign_buffer(x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """Room for the `signs` of an output of this shape, if the kernels for `x` gain by them."""
    make = getattr(fast_module(x.device), "sign_buffer", None)
    return make and make(x, shape)


@dataclass(eq=False)
class Filter:
    """The constant weights of a convolution (K, C, H, W) or of a linear layer (K, C).

    Each backend rearranges them once, on first use, so a filter must not outlive a search.

    Attributes:
        scale: A factor (K,) for each output channel, such as a folded BatchNorm's.
    """

    weight: Tensor
    scale: Tensor | None = None
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    _layouts: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def variant(self) -> Hashable:
        return self.weight.shape, self.stride, self.padding, self.dilation, self.groups

    @property
    def kernel(self) -> Pair:
        return (1, 1) if self.weight.ndim == 2 else (self.weight.shape[2], self.weight.shape[3])

    @property
    def dense(self) -> bool:
        """Whether it has the geometry that the kernels take."""
        return self.groups == 1 and self.dilation == (1, 1) and self.stride[0] == self.stride[1]

    def layout[T](self, name: Hashable, make: Callable[[], T]) -> T:
        if name not in self._layouts:
            self._layouts[name] = make()
        return self._layouts[name]

    def folded(self, dtype: torch.dtype, transposed: bool = False) -> Tensor:
        """The scaled weights in channels-last order, with K and C swapped if `transposed`."""

        def make() -> Tensor:
            if transposed:
                return channels_last(self.folded(dtype).transpose(0, 1))
            out = self.weight.new_empty(self.weight.movedim(1, -1).shape, dtype=dtype)
            if self.scale is None:
                return out.movedim(-1, 1).copy_(self.weight)
            scale = self.scale.view(-1, *[1] * (self.weight.ndim - 1))
            return torch.mul(self.weight, scale, out=out.movedim(-1, 1))

        return self.layout((dtype, transposed), make)

    def output_shape(self, x: Tensor, size: tuple[int, ...] | None) -> tuple[int, ...]:
        """The shape of ``conv(x, self, size=size)`` for a dense filter."""
        if size is not None:
            return (len(x), self.weight.shape[1], *size)
        return (len(x), len(self.weight), *_sides(x, self.kernel, self.stride, self.padding))


class Window(NamedTuple):
    """The geometry of a max-pool."""

    kernel: Pair
    stride: Pair
    padding: Pair

    def output_shape(self, x: Tensor) -> tuple[int, ...]:
        return (*x.shape[:2], *_sides(x, *self))

    def corners(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """The row (H, 1) and the column (W,) at which each window begins."""
        axes = zip(output.shape[2:], self.stride, self.padding, strict=True)
        top, left = (torch.arange(n, device=output.device) * s - p for n, s, p in axes)
        return top[:, None], left


def _is_open(gate: Tensor, like: Tensor) -> Tensor:
    if gate.dtype != torch.uint8:
        return gate > 0
    bits = gate[..., None] >> torch.arange(8, device=gate.device) & 1
    return bits.bool().view(like.movedim(1, -1).shape).movedim(-1, 1)


@Fused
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
    """``x * scale + bias``, with a value of each per channel, and then the epilogue.

    Args:
        reuse: Whether the result may overwrite `x`. On a CPU it does, if `x` is channels-last.
    """
    shape = (-1, *[1] * (x.ndim - 2))
    if reuse:
        y = x if scale is None else x.mul_(scale.view(shape))
    else:
        y = x.clone() if scale is None else x * scale.view(shape)
    if bias is not None:
        y += bias.view(shape)
    if addend is not None:
        y += addend
    if gate is not None:
        y.masked_fill_(~_is_open(gate, y), 0)
    if signs is not None:
        bits = (y > 0).movedim(1, -1).reshape(*signs.shape, 8)
        signs.copy_((bits << torch.arange(8, device=x.device)).sum(-1))
    return (y.relu_() if relu else y).to(x.dtype)


@Fused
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
    """A convolution or linear layer, its bias and the epilogue.

    Args:
        size: Asks for the layer's input gradient instead, with `x` as its output's gradient. It
            gives the input's height and width, and is ``()`` for a linear layer.
    """
    weight = filter.folded(x.dtype)
    geometry = filter.stride, filter.padding, filter.dilation
    if x.ndim == 2:
        y = x @ (weight.T if size is None else weight)
    elif size is None:
        y = F.conv2d(x, weight, None, *geometry, filter.groups)
    else:
        like = x.new_empty(len(x), *size, weight.shape[1] * filter.groups).movedim(-1, 1)
        y = torch.ops.aten.convolution_backward(
            x, like, weight, None, *geometry, False, (0, 0), filter.groups, (True, False, False)
        )[0]
    if bias is None and addend is None and gate is None and not relu:
        return channels_last(y)
    return pointwise(channels_last(y), None, bias, addend, gate, relu, signs, True)


@Fused
def max_pool(x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and a byte that says which of its taps that was."""
    # In channels-last order, CUDA places a maximum of -inf outside its window.
    y, places = F.max_pool2d(x.contiguous(), *window, return_indices=True)
    top, left = window.corners(y)
    taps = (places // x.shape[3] - top) * window.kernel[1] + places % x.shape[3] - left
    return channels_last(y), channels_last(taps.byte())


@Fused
def max_unpool(
    grad: Tensor,
    taps: Tensor,
    window: Window,
    size: tuple[int, ...],
    addend: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """The input gradient of `max_pool`, for an input of this height and width, and the epilogue."""
    top, left = window.corners(grad)
    places = (top + taps // window.kernel[1]) * size[1] + left + taps % window.kernel[1]
    planes = grad.shape[:2]
    y = grad.new_zeros(*planes, size[0] * size[1])
    y = y.scatter_add(2, places.flatten(2), grad.reshape(*planes, -1)).view(*planes, *size)
    return pointwise.twin(y, None, None, addend, gate)


def pools(x: Tensor, window: Window) -> bool:
    """Whether a kernel takes this max-pool. Without one, PyTorch's own is faster than the twin."""
    takes = getattr(fast_module(x.device), "pools", None)
    return bool(takes and takes(x, window))


def conv_method(x: Tensor, filter: Filter) -> str | None:
    """The name of the kernel that `conv` runs, or None where PyTorch does the multiplying."""
    module = fast_module(x.device)
    return None if module is None else module.conv_method(x, filter)
