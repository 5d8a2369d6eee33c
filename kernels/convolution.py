"""Chooses the kernel for a convolution or a linear layer, or for its input gradient."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fastrobust.kernels.epilogue import MAX_ELEMENTS
from fastrobust.kernels.gathered import gathered
from fastrobust.kernels.stacked import stacked
from fastrobust.ops.layers import Filter

_STACKED, _GATHERED = "Triton, stacked", "Triton, gathered"
_LEAST_STACK = 64  # A power of two, as a kernel is checked once for each octave of sizes.


@functools.cache
def _has_copy_engine(device: torch.device) -> bool:
    """The interpreter, which runs on the CPU, imitates it."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (9, 0)


def _may_round(x: Tensor) -> bool:
    """Whether PyTorch itself would multiply it in less than full float32."""
    backends: Any = torch.backends
    setting = backends.cudnn.conv if x.ndim == 4 else backends.cuda.matmul
    return x.element_size() == 2 or (x.element_size() == 4 and setting.fp32_precision == "tf32")


def conv_method(x: Tensor, filter: Filter) -> str | None:
    if not filter.dense or not _may_round(x):
        return None
    if len(x) >= _LEAST_STACK and _has_copy_engine(x.device):
        return _STACKED
    aligned_or_thin = x.shape[1] % 16 == 0 or x.shape[1] < 16
    return _GATHERED if x.element_size() == 2 and aligned_or_thin else None


def conv(
    x: Tensor,
    filter: Filter,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
    size: tuple[int, ...] | None = None,
    signs: None = None,
) -> Tensor:
    method = conv_method(x, filter)
    if method is None or max(x.numel(), math.prod(filter.output_shape(x, size))) > MAX_ELEMENTS:
        return NotImplemented
    return (stacked if method == _STACKED else gathered)(x, filter, bias, addend, gate, relu, size)
