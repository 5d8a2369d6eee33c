"""Reads the arguments of the PyTorch functions that the fused layers stand in for."""

from collections.abc import Mapping, Sequence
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


def _pair(value: Any) -> Pair:
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)


def conv_geometry(conv: Mapping[str, Any], weight: Tensor) -> tuple[Pair, Pair, Pair, int] | None:
    """The stride, padding, dilation and groups, if opposite sides are padded alike."""
    padding, dilation = conv["padding"], _pair(conv["dilation"])
    if padding == "same":
        reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        if reach[0] % 2 or reach[1] % 2:
            return None
        padding = reach[0] // 2, reach[1] // 2
    return (
        _pair(conv["stride"]),
        _pair(0 if padding == "valid" else padding),
        dilation,
        conv["groups"],
    )


def window(pool: Mapping[str, Any]) -> Window | None:
    if pool["ceil_mode"] or pool["return_indices"] or _pair(pool["dilation"]) != (1, 1):
        return None
    kernel = pool["kernel_size"]
    return Window(_pair(kernel), _pair(pool["stride"] or kernel), _pair(pool["padding"]))
