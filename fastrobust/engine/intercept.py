"""Runs a training pass on the CPU kernels, by taking over the calls that they can answer.

Nothing is captured or folded. The user's own code runs, with its hooks, dropout and buffers, and
each call that is taken over gives PyTorch's result but for rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fastrobust.engine import calls, learning
from fastrobust.ops import layers, memory
from fastrobust.ops.backend import current_backend, fast_module

# Handing a layer over costs more than it saves below this many values, or 512 times the products.
_SMALL = 1 << 18
_IN_PLACE = F.relu_, torch.relu_, Tensor.relu_


def _least() -> int:
    return 0 if current_backend() == "fast" else _SMALL


def _is_activation(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.is_cpu
        and x.dtype == torch.float32
        and x.layout == torch.strided
        and x.ndim == 4
        and x.numel() > 0
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def _per_channel(count: int, *tensors: Any) -> bool:
    return all(t is None or (t.shape, t.dtype) == ((count,), torch.float32) for t in tensors)


def _undisturbed() -> bool:
    """Checkpointing repeats calls out of our sight, and transforms hand over no real tensors."""
    return not (
        torch.is_autocast_enabled("cpu")
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch._C._are_functorch_transforms_active()
    )


class _Kernels(TorchFunctionMode):
    """Each method returns None for a call that it leaves to PyTorch, errors included."""

    def __init__(self) -> None:
        super().__init__()
        self._least = _least()
        # The outputs of BatchNorm, each with whether a ReLU has followed.
        self._origins = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        method, plain = _METHODS.get(func), all(kind is Tensor for kind in types)
        if method and plain and args and _is_activation(args[0]) and _undisturbed():
            result = method(self, func, args, kwargs)
            if result is not None:
                return result
        if len(self._origins):  # Any other use may change a tensor, even unseen, through `.data`.
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, Tensor):
                    self._origins.pop(value, None)
        return func(*args, **kwargs)

    def conv(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        conv = calls.named(calls.CONV, args, kwargs)
        x, weight, bias = conv["input"], conv["weight"], conv["bias"]
        fits = weight.is_cpu and weight.dtype == x.dtype and weight.ndim == 4
        if not fits or weight.shape[1] != x.shape[1] or not _per_channel(len(weight), bias):
            return None
        geometry = calls.conv_geometry(conv, weight)
        if not geometry or not (filter := layers.Filter(weight, None, *geometry)).dense:
            return None
        shape = torch.Size(filter.output_shape(x, None))
        if (
            min(shape) < 1
            or max(shape.numel(), shape.numel() * weight[0].numel() >> 9) < self._least
        ):
            return None
        origin, rectified = self._origins.get(x, (None, False))
        return learning.Conv.apply(x, weight, bias, geometry, origin if rectified else None)

    def norm(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        x, mean, variance, weight, bias, training, momentum, eps = calls.named(
            calls.NORM, args, kwargs
        ).values()
        if not training or x.numel() < max(self._least, 2 * x.shape[1]):
            return None
        if not _per_channel(x.shape[1], mean, variance, weight, bias):
            return None
        origin, unbiased = learning.normalize(x, weight, bias, eps)
        for running, new in ((mean, origin.statistics[0]), (variance, unbiased)):
            if running is not None:
                running.data.lerp_(new, momentum)
        y = learning.Norm.apply(x, weight, bias, origin)
        self._origins[y] = origin, False
        return y

    def relu(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        x, in_place = calls.named(
            {"input": None, "inplace": func in _IN_PLACE}, args, kwargs
        ).values()
        if x.numel() < self._least or x.grad_fn is None or not torch.is_grad_enabled():
            return None
        if (signs := layers.sign_buffer(x, x.shape)) is None:
            return None
        y = learning.Relu.apply(x, signs, bool(in_place))
        if x in self._origins:
            self._origins[y] = self._origins[x][0], True
        return y

    def add(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        x, other = args[0], args[-1]
        alike = len(args) == 2 and not kwargs and _is_activation(other) and other.shape == x.shape
        return learning.Add.apply(x, other) if alike and x.numel() >= self._least else None

    def pool(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        x, window = args[0], calls.window(calls.named(calls.POOL, args, kwargs))
        if not window or x.numel() < self._least or not layers.pools(x, window):
            return None
        covered = all(2 * p <= k for p, k in zip(window.padding, window.kernel, strict=True))
        return (
            learning.MaxPool.apply(x, window)
            if covered and min(window.output_shape(x)) > 0
            else None
        )


_METHODS: dict[Any, Callable[..., Tensor | None]] = {
    F.conv2d: _Kernels.conv,
    F.batch_norm: _Kernels.norm,
    **dict.fromkeys([*calls.RELUS, Tensor.relu, Tensor.relu_], _Kernels.relu),
    **dict.fromkeys([torch.add, Tensor.add, Tensor.__add__], _Kernels.add),
    **dict.fromkeys(calls.POOLS, _Kernels.pool),
}


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


@contextmanager
def on_kernels(model: nn.Module, x: Tensor, widest: int) -> Iterator[None]:
    """For a pass of `x`, whose widest layer has this many values for each image.

    A model that the user has compiled, wholly or in part, runs as that.
    """
    useful = len(x) * widest >= _least() and _is_activation(x) and _undisturbed()
    useful = useful and fast_module(x.device) is not None
    if not useful or any(map(_is_compiled, model.modules())):
        yield
        return
    with memory.drawing_on(memory.Pool(waste=1, limit=6)), _Kernels():
        yield
