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
    """``relu(scale * conv(x) + bias + addend)`` with the weights of one search, or a max-pool.

    Attributes:
        filter: The convolution with `scale` folded in, or None if `scale` acts alone.
        masks_output: Whether this layer applies its own ReLU's mask, since no other adopts it.
        masks_input: Whether it has adopted the output of a ReLU.
        relays: Whether it also returns its input, for the later users of an adopted value.
    """

    filter: layers.Filter | None
    scale: Tensor | None
    bias: Tensor | None
    window: layers.Window | None
    relu: bool
    masks_output: bool
    masks_input: bool
    relays: bool

    def cast(self, x: Tensor) -> Tensor:
        dtype = autocast_dtype(x.device) if self.filter else None
        return x if dtype is None else x.to(dtype)

    def _signs(self, x: Tensor) -> Tensor | None:
        if not self.relu or not x.requires_grad or (self.filter and not self.filter.dense):
            return None
        return layers.sign_buffer(x, self.filter.output_shape(x, None) if self.filter else x.shape)

    def __call__(self, x: Tensor, addend: Tensor | None) -> Any:
        # A ReLU's output carries its signs to the layer that adopts it.
        gate, x = getattr(x, "signs", None), layers.channels_last(self.cast(x))
        if addend is not None and addend.dtype != x.dtype:
            addend = addend.to(x.dtype)
        signs = self._signs(x)
        result = _Fused.apply(x, addend, (self, gate, signs))
        if signs is not None:
            (result[0] if self.relays else result).signs = signs
        return result


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, rest: tuple) -> Any:
        (layer, gate, signs), taps = rest, None
        if layer.filter:
            y = layers.conv(x, layer.filter, layer.bias, addend, None, layer.relu, None, signs)
        elif layer.window:
            y, taps = layers.max_pool(x, layer.window)
        else:
            y = layers.pointwise(x, layer.scale, layer.bias, addend, None, layer.relu, signs)
        ctx.layer, ctx.size = layer, tuple(x.shape[2:])
        ctx.save_for_backward(
            (x if gate is None else gate) if layer.masks_input else None,
            (y if signs is None else signs) if layer.masks_output else None,
            taps,
        )
        y = y.detach()  # The next node may write to it, which autograd forbids for a view.
        return (y, x) if layer.relays else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor, relayed: Tensor | None = None) -> Any:
        layer: FusedLayer = ctx.layer
        gate, own_gate, taps = ctx.saved_tensors
        if own_gate is not None:
            grad = layers.pointwise(grad, None, None, None, own_gate)
        if not ctx.needs_input_grad[0]:
            below = None
        elif layer.filter:
            below = layers.conv(grad, layer.filter, None, relayed, gate, False, ctx.size)
        elif layer.window:
            below = layers.max_unpool(grad, taps, layer.window, ctx.size, relayed, gate)
        else:
            unchanged = layer.scale is None and relayed is None and gate is None
            below = grad if unchanged else layers.pointwise(grad, layer.scale, None, relayed, gate)
        return below, grad if ctx.needs_input_grad[1] else None, None
