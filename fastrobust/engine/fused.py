"""A fused layer under autograd: one operation forwards, one backwards, no weight gradients.

A ReLU's mask and the sum at a residual's fork would each cost a pass over the gradient. So when a
layer is the first to use another's output, it *adopts* that value: later users get it from this
layer, and this layer's backward operation adds their gradient and applies the producer's mask.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastrobust.engine.state import autocast_dtype
from fastrobust.ops import layers


@dataclass(frozen=True)
class FusedLayer:
    """``relu(scale * conv(x) + bias + addend)``, with the weights of one search.

    Attributes:
        filter: The convolution with `scale` folded in, or None if `scale` acts alone.
        masks_output: Whether this layer applies its own ReLU's mask, since no other adopts it.
        masks_input: Whether it has adopted the output of a ReLU.
        relays: Whether it also returns its input, for the later users of an adopted value.
    """

    filter: layers.Filter | None
    scale: Tensor | None
    bias: Tensor | None
    relu: bool
    masks_output: bool
    masks_input: bool
    relays: bool

    def cast(self, x: Tensor) -> Tensor:
        dtype = autocast_dtype(x.device) if self.filter else None
        return x if dtype is None else x.to(dtype)

    def __call__(self, x: Tensor, addend: Tensor | None) -> Any:
        x = layers.channels_last(self.cast(x))
        return _Fused.apply(x, None if addend is None else addend.to(x.dtype), self)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, layer: FusedLayer) -> Any:
        if layer.filter:
            y = layers.conv(x, layer.filter, layer.bias, addend, None, layer.relu)
        else:
            y = layers.pointwise(x, layer.scale, layer.bias, addend, None, layer.relu)
        ctx.layer, ctx.size = layer, tuple(x.shape[2:])
        ctx.save_for_backward(x if layer.masks_input else None, y if layer.masks_output else None)
        y = y.detach()  # The next node may write to it, which autograd forbids for a view.
        return (y, x) if layer.relays else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor, relayed: Tensor | None = None) -> Any:
        layer: FusedLayer = ctx.layer
        x, y = ctx.saved_tensors
        if y is not None:
            grad = layers.pointwise(grad, None, None, None, y)
        below = None
        if ctx.needs_input_grad[0] and layer.filter:
            below = layers.conv(grad, layer.filter, None, relayed, x, False, ctx.size)
        elif ctx.needs_input_grad[0]:
            unchanged = layer.scale is None and relayed is None and x is None
            below = grad if unchanged else layers.pointwise(grad, layer.scale, None, relayed, x)
        return below, grad if ctx.needs_input_grad[1] else None, None
