"""The layers of a training pass under autograd, on the kernels of `fastrobust.ops`.

A backward pass that will itself be differentiated takes PyTorch's own functions.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.ops import layers, learning, memory


class Normalized(NamedTuple):
    """What a BatchNorm's output is made from. It is cheaper to make again than to keep."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    statistics: Tensor  # Each channel's mean, inverse deviation, scale and shift.
    eps: float

    def plain(self) -> Tensor:
        return F.batch_norm(self.x, None, None, self.weight, self.bias, True, 0.0, self.eps)

    def fast(self, relu: bool) -> Tensor:
        scale, shift = self.statistics[2:]
        return layers.pointwise(self.x, scale, shift, None, None, relu)


def _plain_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    # Aliases keep each gradient partial, where one input was computed from another.
    aliases = [t.view_as(t) if t is not None and t.requires_grad else t for t in inputs]
    live = [t for t in aliases if t is not None and t.requires_grad]
    found = iter(torch.autograd.grad(function(*aliases), live, grad, create_graph=True))
    return [next(found) if t is not None and t.requires_grad else None for t in aliases]


class _Layer(torch.autograd.Function):
    """Its backward pass reuses the forward pass's memory, for as long as any of that is in use."""

    @staticmethod
    def keep(ctx: Any, *tensors: Tensor | None) -> None:
        ctx.save_for_backward(*tensors)
        ctx.pool = (pool := memory.current()) and weakref.ref(pool)

    @staticmethod
    def pooled(ctx: Any) -> AbstractContextManager:
        return memory.drawing_on(ctx.pool and ctx.pool())


class Conv(_Layer):
    """`origin` is given if `x` is the ReLU of a BatchNorm's output."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: tuple,
        origin: Normalized | None,
    ) -> Tensor:
        ctx.geometry, ctx.size, ctx.eps = geometry, tuple(x.shape[2:]), origin and origin.eps
        _Layer.keep(ctx, weight, bias, *(origin[:4] if origin else [x]))
        return layers.conv(x, layers.Filter(weight, None, *geometry), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, bias, x, *rest = ctx.saved_tensors
        origin = Normalized._make([x, *rest, ctx.eps]) if rest else None
        if torch.is_grad_enabled():
            inputs = origin.plain().relu() if origin else x, weight, bias
            grads = _plain_gradients(lambda *a: F.conv2d(*a, *ctx.geometry), inputs, grad)
            return *grads, None, None
        filter, grad = layers.Filter(weight, None, *ctx.geometry), layers.channels_last(grad)
        below = own = None
        with _Layer.pooled(ctx):
            if ctx.needs_input_grad[1]:
                own = learning.weight_gradient(origin.fast(True) if origin else x, grad, filter)
            if ctx.needs_input_grad[0]:
                below = layers.conv(grad, filter, None, None, None, False, ctx.size)
        return below, own, grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None, None, None


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Normalized, Tensor]:
    """A BatchNorm in train mode, up to its output, and the batch's unbiased variance."""
    with torch.no_grad():
        # Any value of a channel is near enough to its mean to keep the squares from cancelling.
        centre, count = x[0, :, x.shape[2] // 2, x.shape[3] // 2], x.numel() // x.shape[1]
        offset, square = learning.moments(x, x, centre, centre) / count
        mean, variance = centre + offset, (square - offset * offset).clamp(min=0)
        inverse = (variance + eps).rsqrt()
        scale = inverse if weight is None else inverse * weight
        shift = -mean * scale if bias is None else bias - mean * scale
        statistics = torch.stack([mean, inverse, scale, shift]).float()
    return Normalized(x, weight, bias, statistics, eps), (variance * count / (count - 1)).float()


class Norm(_Layer):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, known: Normalized
    ) -> Tensor:
        ctx.eps = known.eps
        _Layer.keep(ctx, x, weight, bias, known.statistics)
        return known.fast(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        *inputs, statistics = ctx.saved_tensors
        if torch.is_grad_enabled():

            def plain(*aliases: Any) -> Tensor:
                return Normalized._make([*aliases, statistics, ctx.eps]).plain()

            return *_plain_gradients(plain, inputs, grad), None
        x, grad, (mean, inverse, scale, _) = inputs[0], layers.channels_last(grad), statistics
        total, product = learning.moments(grad, x, torch.zeros_like(mean), mean)
        along, share = product * inverse, scale / (x.numel() // x.shape[1])
        slope = -share * along * inverse
        factors = torch.stack([scale, slope, -share * total - slope * mean]).float()
        with _Layer.pooled(ctx):
            below = learning.blend(grad, x, factors) if ctx.needs_input_grad[0] else None
        own = zip((along, total), ctx.needs_input_grad[1:3], strict=True)
        return below, *(value.float() if wanted else None for value, wanted in own), None


class Relu(_Layer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, signs: Tensor, in_place: bool) -> Tensor:
        _Layer.keep(ctx, signs)
        y = layers.pointwise(x, None, None, None, None, True, signs, in_place)
        if not in_place:
            return y
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        mask = layers.pointwise.twin if torch.is_grad_enabled() else layers.pointwise
        with _Layer.pooled(ctx):
            return mask(grad, None, None, None, *ctx.saved_tensors), None, None


class Add(_Layer):
    """PyTorch's own would ask the system for new memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor) -> Tensor:
        return layers.pointwise(x, None, None, other)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, grad


class MaxPool(_Layer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: layers.Window) -> Tensor:
        y, taps = layers.max_pool(x, window)
        ctx.window, ctx.size = window, tuple(x.shape[2:])
        _Layer.keep(ctx, taps)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        unpool = layers.max_unpool.twin if torch.is_grad_enabled() else layers.max_unpool
        with _Layer.pooled(ctx):
            return unpool(grad, ctx.saved_tensors[0], ctx.window, ctx.size), None
