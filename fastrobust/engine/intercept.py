"""Runs a training pass on the CPU kernels, by taking over the calls that they can answer.

Nothing is captured or folded. The user's own code runs, with its hooks, dropout and buffers, and
each call that is taken over gives PyTorch's result but for rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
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
_RESIZING = {Tensor.resize_, Tensor.resize_as_, Tensor.storage, Tensor.untyped_storage}


def _least() -> int:
    return 0 if current_backend() == "fast" else _SMALL


def _is_plain(t: Any) -> bool:
    """Whether its values are float32 in ordinary memory."""
    return (
        type(t) in (Tensor, nn.Parameter)
        and t.is_cpu
        and t.dtype == torch.float32
        and t.layout == torch.strided
        and not (t.is_neg() or t.is_nested)
    )


def _is_activation(x: Any) -> bool:
    """Whether PyTorch would answer it in channels-last order. Sizes of 1 can leave that open."""
    if not _is_plain(x) or x.ndim != 4 or not x.numel() or min(x.shape[2:]) < 2:
        return False
    return x.stride(1) == 1 and x.is_contiguous(memory_format=torch.channels_last)


def _per_channel(count: int, *tensors: Any) -> bool:
    return all(t is None or (_is_plain(t) and t.shape == (count,)) for t in tensors)


def _undisturbed() -> bool:
    """Checkpointing repeats calls out of our sight, and the others must see every operation."""
    return not (
        torch.is_autocast_enabled("cpu")
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _shares(result: Any, value: Tensor) -> bool:
    return isinstance(result, np.ndarray) or (
        isinstance(result, Tensor) and torch._C._is_alias_of(result, value)  # type: ignore[attr-defined]
    )


class _Made(NamedTuple):
    """An output of the kernels and, while it is unchanged, the BatchNorm that it comes from."""

    origin: learning.Normalized | None = None
    version: int = 0
    rectified: bool = False


class _Kernels(TorchFunctionMode):
    """Each method returns None for a call that it leaves to PyTorch, errors included."""

    def __init__(self) -> None:
        super().__init__()
        self._least, self._made = _least(), WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        method = _METHODS.get(func)
        if method and args and _is_activation(args[0]) and _undisturbed():
            result = method(self, func, args, kwargs)
            if result is not None:
                self._made.setdefault(result, _Made())
                return result
        given = tree_leaves((args, kwargs)) if len(self._made) else ()
        ours = [value for value in given if isinstance(value, Tensor) and value in self._made]
        for value in ours:  # Any other use may change it, even unseen, through `.data`.
            self._made[value] = _Made()
            resized = func in _RESIZING or value is kwargs.get("out")
            if resized and not value.untyped_storage().resizable():
                value.data = value.data.clone()
        result = func(*args, **kwargs)
        for value in ours:
            if any(_shares(each, value) for each in tree_leaves(result)):
                learning.Relu.watch(value)
        return result

    def _origin(self, x: Tensor) -> _Made:
        made = self._made.get(x, _Made())
        return made if made.origin and made.version == x._version else _Made()

    def conv(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        conv = calls.named(calls.CONV, args, kwargs)
        x, weight, bias = conv["input"], conv["weight"], conv["bias"]
        fits = _is_plain(weight) and weight.ndim == 4 and weight.numel() > 0
        if not fits or weight.shape[1] != x.shape[1] or not _per_channel(len(weight), bias):
            return None
        geometry = calls.conv_geometry(conv, weight)
        if not geometry or not (filter := layers.Filter(weight, None, *geometry)).dense:
            return None
        shape = torch.Size(filter.output_shape(x, None))
        work = max(shape.numel(), shape.numel() * weight[0].numel() >> 9)
        if min(shape) < 1 or work < self._least:
            return None
        origin, _, rectified = self._origin(x)
        return learning.Conv.apply(x, weight, bias, geometry, origin if rectified else None)

    def norm(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        x, *tensors, training, momentum, eps = calls.named(calls.NORM, args, kwargs).values()
        running = [t for t in tensors[:2] if t is not None]
        if not training or x.numel() < self._least or not _per_channel(x.shape[1], *tensors):
            return None
        if len(running) == 1 or any(t.requires_grad for t in running) or not eps > 0:
            return None
        origin, unbiased = learning.normalize(x, tensors[2], tensors[3], eps)
        for statistic, new in zip(running, (origin.statistics[0], unbiased), strict=False):
            statistic.data.lerp_(new, momentum)
        y = learning.Norm.apply(*origin[:3], origin)
        if y.requires_grad:
            self._made[y] = _Made(origin, y._version)
        return y

    def relu(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        usual = {"input": None, "inplace": func in _IN_PLACE}
        x, in_place = calls.named(usual, args, kwargs).values()
        if x.numel() < self._least or x.grad_fn is None or not torch.is_grad_enabled():
            return None
        if (signs := layers.sign_buffer(x, x.shape)) is None:
            return None
        origin = self._origin(x).origin
        y = learning.Relu.apply(x, signs, bool(in_place))
        self._made[y] = _Made(origin, y._version, True)
        return y

    def add(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        x, other = args[0], args[-1]
        alike = len(args) == 2 and not kwargs and _is_activation(other) and other.shape == x.shape
        return learning.Add.apply(x, other) if alike and x.numel() >= self._least else None

    def pool(self, func: Any, args: tuple, kwargs: dict) -> Tensor | None:
        x, window = args[0], calls.window(calls.named(calls.POOL, args, kwargs))
        if not window or x.numel() < self._least or not layers.pools(x, window):
            return None
        return learning.MaxPool.apply(x, window) if min(window.output_shape(x)) > 0 else None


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
