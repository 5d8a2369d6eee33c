"""Reads the arguments of the PyTorch functions that the fused layers stand in for."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.ops.layers import Pair, Window

RELUS = F.relu, F.relu_, torch.relu, torch.relu_
POOLS = F.max_pool2d, torch.max_pool2d

# Each function's parameters in order, with their defaults.
CONV: dict[str, Any] = dict.fromkeys(["input", "weight", "bias"])
CONV |= {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
NORM: dict[str, Any] = dict.fromkeys(["input", "running_mean", "running_var", "weight", "bias"])
NORM |= {"training": False, "momentum": 0.1, "eps": 1e-5}
POOL: dict[str, Any] = dict.fromkeys(["input", "kernel_size", "stride"])
POOL |= {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}


def named(defaults: Mapping[str, Any], args: Sequence, kwargs: Mapping) -> dict[str, Any]:
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _pair(value: Any, least: int) -> Pair | None:
    """None for anything that PyTorch may refuse, or read in another way."""
    values = value if isinstance(value, list | tuple) else [value]
    whole = all(
        isinstance(v, Integral) and not isinstance(v, bool) and int(v) >= least for v in values
    )
    return (int(values[0]), int(values[-1])) if whole and len(values) in (1, 2) else None


def conv_geometry(conv: Mapping[str, Any], weight: Tensor) -> tuple[Pair, Pair, Pair, int] | None:
    """The stride, padding, dilation and groups, if opposite sides are padded alike."""
    stride, dilation, padding = (
        _pair(conv["stride"], 1),
        _pair(conv["dilation"], 1),
        conv["padding"],
    )
    if isinstance(padding, str) and dilation:
        reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        same = padding == "same" and stride == (1, 1) and not (reach[0] % 2 or reach[1] % 2)
        padding = [r // 2 for r in reach] if same else 0 if padding == "valid" else None
    if not (stride and dilation and (padding := _pair(padding, 0))):
        return None
    return stride, padding, dilation, conv["groups"]


def window(pool: Mapping[str, Any]) -> Window | None:
    if pool["ceil_mode"] or pool["return_indices"] or _pair(pool["dilation"], 1) != (1, 1):
        return None
    kernel, padding = _pair(pool["kernel_size"], 1), _pair(pool["padding"], 0)
    stride = kernel if pool["stride"] is None else _pair(pool["stride"], 1)
    if not (kernel and stride and padding) or any(2 * padding[i] > kernel[i] for i in (0, 1)):
        return None
    return Window(kernel, stride, padding)
