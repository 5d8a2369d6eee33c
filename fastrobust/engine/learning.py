"""The layers of a training pass under autograd, on the kernels of `fastrobust.ops`.

A backward pass that is batched, or will itself be differentiated, takes PyTorch's own functions.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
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
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep each gradient partial, where one input was computed from another.
        aliases = [t.view_as(t) if t is not None and t.requires_grad else t for t in inputs]
        live = [t for t in aliases if t is not None and t.requires_grad]
        found = iter(live and torch.autograd.grad(function(*aliases), live, grad, None, again))
    return [next(found) if t is not None and t.requires_grad else None for t in aliases]


def _keep(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    ctx.pool = (pool := memory.current()) and weakref.ref(pool)


def _backward(gradients: Callable[[Any, Tensor, bool], tuple]) -> Any:
    """It is told whether to take PyTorch's functions, and reuses the forward pass's memory."""

    def backward(ctx: Any, grad: Tensor | None) -> tuple:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        batched = type(grad) is not Tensor or not torch._C._has_storage(grad)
        wrapped = batched or torch._C._are_functorch_transforms_active()
        with memory.drawing_on(ctx.pool and ctx.pool()):
            return gradients(ctx, grad, wrapped or torch.is_grad_enabled())

    return staticmethod(backward)


class Conv(Function):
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
        _keep(ctx, weight, *(origin[:4] if origin else [x]))
        return layers.conv(x, layers.Filter(weight, None, *geometry), bias)

    @_backward
    def backward(ctx: Any, grad: Tensor, plain: bool) -> Any:
        weight, x, *rest = ctx.saved_tensors
        origin, below, own = Normalized._make([x, *rest, ctx.eps]) if rest else None, None, None
        if plain:
            with torch.enable_grad():
                inputs = origin.plain().relu() if origin else x, weight, None
            below, own, _ = _plain_gradients(lambda *a: F.conv2d(*a, *ctx.geometry), inputs, grad)
        else:
            filter, grad = layers.Filter(weight, None, *ctx.geometry), layers.channels_last(grad)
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
    bias = (
        None if bias is None else bias.clone()
    )  # PyTorch lets it change before the backward pass.
    return Normalized(x, weight, bias, statistics, eps), (variance * count / (count - 1)).float()


class Norm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, known: Normalized
    ) -> Tensor:
        ctx.eps = known.eps
        _keep(ctx, *known[:4])
        return known.fast(False)

    @_backward
    def backward(ctx: Any, grad: Tensor, plain: bool) -> Any:
        *inputs, statistics = ctx.saved_tensors
        if plain:

            def norm(*aliases: Any) -> Tensor:
                return Normalized._make([*aliases, statistics, ctx.eps]).plain()

            return *_plain_gradients(norm, inputs, grad), None
        x, grad, (mean, inverse, scale, _) = inputs[0], layers.channels_last(grad), statistics
        total, product = learning.moments(grad, x, torch.zeros_like(mean), mean)
        along, share = product * inverse, scale / (x.numel() // x.shape[1])
        slope = -share * along * inverse
        factors = torch.stack([scale, slope, -share * total - slope * mean]).float()
        below = learning.blend(grad, x, factors) if ctx.needs_input_grad[0] else None
        own = zip((along, total), ctx.needs_input_grad[1:3], strict=True)
        return below, *(value.float() if wanted else None for value, wanted in own), None


class Relu(Function):
    """It keeps its output's signs, where PyTorch keeps the output and sees unversioned edits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, signs: Tensor, in_place: bool) -> Tensor:
        _keep(ctx, signs)
        ctx.watched = None
        y = layers.pointwise(x, None, None, None, None, True, signs, in_place)
        if in_place:
            ctx.mark_dirty(x)
        return x if in_place else y

    @staticmethod
    def watch(y: Tensor) -> None:
        """If `y` is an output, read its signs again in the backward pass."""
        if isinstance(node := y.grad_fn, Relu._backward_cls):  # type: ignore[attr-defined]
            node.watched = y.detach(), y._version

    @_backward
    def backward(ctx: Any, grad: Tensor, plain: bool) -> Any:
        (signs,), watched, ctx.watched = ctx.saved_tensors, ctx.watched, None
        if watched and watched[0]._version == watched[1] and watched[0].untyped_storage().size():
            layers.pointwise(watched[0], None, None, None, None, False, signs)
        mask = layers.pointwise.twin if plain else layers.pointwise
        return mask(grad, None, None, None, signs), None, None


class Add(Function):
    """PyTorch's own would ask the system for new memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return layers.pointwise(x, None, None, other)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, grad


class MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: layers.Window) -> Tensor:
        y, taps = layers.max_pool(x, window)
        ctx.window, ctx.size = window, tuple(x.shape[2:])
        _keep(ctx, taps)
        return y

    @_backward
    def backward(ctx: Any, grad: Tensor, plain: bool) -> Any:
        unpool = layers.max_unpool.twin if plain else layers.max_unpool
        return unpool(grad, ctx.saved_tensors[0], ctx.window, ctx.size), None
