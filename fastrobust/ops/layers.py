"""The fused operations of a network pass, with their twins.

Activations are (N, C, H, W) in channels-last order, or (N, C). Both operations end with the same
epilogue: add `addend`, zero the entries where `gate` is not positive, and apply ReLU if asked.
A forward pass uses it for a residual and its ReLU. A backward pass uses it to add the gradient
that came by the residual, and to apply the mask of the ReLU whose output is `gate`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.ops.backend import Fused, fast_module

Pair = tuple[int, int]


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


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
    _layouts: dict[Hashable, Tensor] = field(default_factory=dict)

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

    def layout(self, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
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
        sides = zip(x.shape[2:], self.padding, self.kernel, self.stride, strict=False)
        return (len(x), len(self.weight), *((n + 2 * p - k) // s + 1 for n, p, k, s in sides))


@Fused
def pointwise(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """``x * scale + bias``, with a value of each per channel, and then the epilogue."""
    shape = (-1, *[1] * (x.ndim - 2))
    y = x.clone() if scale is None else x * scale.view(shape)
    if bias is not None:
        y += bias.view(shape)
    if addend is not None:
        y += addend
    if gate is not None:
        y = y.where(gate > 0, 0)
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
    return pointwise(channels_last(y), None, bias, addend, gate, relu)


def conv_method(x: Tensor, filter: Filter) -> str | None:
    """The name of the kernel that `conv` runs, or None where PyTorch does the multiplying."""
    module = fast_module(x.device)
    return None if module is None else module.conv_method(x, filter)
