"""Fused operations on images. Each runs as C++, as Triton, as CUDA or as its PyTorch twin.

The functions here check their arguments' shapes. The library itself calls the row and layer
operations in the submodules, which trust their callers.
"""

from typing import Protocol

import torch
from torch import Tensor

from fastrobust.checks import check_count
from fastrobust.ops import rows
from fastrobust.ops.flow import differentiable_warp, grid_unit

__all__ = ["project", "step", "topk", "warp"]


class _Ball(Protocol):
    @property
    def code(self) -> int: ...
    @property
    def eps(self) -> float: ...


def _check(threat: _Ball, z: Tensor, **others: Tensor) -> None:
    if not hasattr(threat, "code"):
        raise TypeError(f"This operation takes Linf, L2 or L1, but got {threat!r}.")
    if z.ndim < 2 or z.numel() == 0 or not z.is_floating_point():
        raise ValueError(f"Expected a batch of float images, but got {z.dtype} {tuple(z.shape)}.")
    for name, other in others.items():
        if (other.shape, other.dtype, other.device) != (z.shape, z.dtype, z.device):
            raise ValueError(
                f"{name} must match z, which is {z.dtype} {tuple(z.shape)} on {z.device}, but it "
                f"is {other.dtype} {tuple(other.shape)} on {other.device}."
            )


def _counts(k: int, like: Tensor) -> Tensor:
    check_count("k", k)
    return torch.full((len(like),), min(k, 2**31 - 1), dtype=torch.int32, device=like.device)


def _step(
    z: Tensor, x: Tensor, grad: Tensor, norm: Tensor, eps: Tensor, size: Tensor, k: Tensor
) -> Tensor:
    return rows.step(z, x, grad, norm, eps, size, k)[0].contiguous()


def _topk(scores: Tensor, k: Tensor) -> Tensor:
    return rows.topk(scores, k).contiguous()


# Kernels take addresses, so the compiler must call them and not trace them.
_opaque_step = torch.library.custom_op("fastrobust::step", _step, mutates_args=())
_opaque_step.register_fake(lambda z, *_: z.new_empty(z.shape))
_opaque_topk = torch.library.custom_op("fastrobust::topk", _topk, mutates_args=())
_opaque_topk.register_fake(lambda scores, k: scores.new_empty(scores.shape[0]))


def step(z: Tensor, x: Tensor, grad: Tensor, threat: _Ball, size: float, *, k: int = 1) -> Tensor:
    """One ascent step from `z` along `grad`, then `project`.

    Args:
        size: The step's length in the threat's norm.
        k: How many pixels an l1 step moves.
    """
    _check(threat, z, x=x, grad=grad)
    count = _counts(k, z)
    flat, x, grad = (t.detach().flatten(1) for t in (z, x, grad))
    norm, eps = torch.full_like(count, threat.code), z.new_full((len(z),), threat.eps)
    run = _opaque_step if torch.compiler.is_compiling() else _step
    return run(flat, x, grad, norm, eps, torch.full_like(eps, size), count).view(z.shape)


def project(z: Tensor, x: Tensor, threat: _Ball) -> Tensor:
    """Bring `z` into the lp `threat` around `x` and into [0, 1].

    For l-infinity and l1 this is the nearest such image. For l2 it scales, then clips.
    """
    return step(z, x, z, threat, 0.0)


def topk(scores: Tensor, k: int) -> Tensor:
    """The k-th largest magnitude in each sample of a batch, or 0 past its end. It does not sort."""
    run = _opaque_topk if torch.compiler.is_compiling() else _topk
    return run(scores.detach().flatten(1), _counts(k, scores))


def warp(x: Tensor, flow: Tensor) -> Tensor:
    """Images (N, C, H, W) read bilinearly at each pixel plus its flow. Differentiable in both.

    It is `grid_sample` with zero padding and ``align_corners=False``, on the identity plus `flow`.

    Args:
        flow: (N, H, W, 2), horizontal then vertical, in grid units: 2 is the whole width or height.
    """
    if x.ndim != 4 or x.numel() == 0 or not x.is_floating_point():
        raise ValueError(f"Expected float images (N, C, H, W), but got {x.dtype} {tuple(x.shape)}.")
    shape = len(x), *x.shape[2:], 2
    if (flow.shape, flow.device) != (shape, x.device) or not flow.is_floating_point():
        raise ValueError(
            f"For these images flow must be floats of shape {shape} on {x.device}, but it is "
            f"{flow.dtype} {tuple(flow.shape)} on {flow.device}. A flow (N, 2, H, W) needs "
            ".permute(0, 2, 3, 1)."
        )
    dtype = torch.promote_types(x.dtype, flow.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    return differentiable_warp(x.to(wide), flow.to(wide).movedim(3, 1), grid_unit(x)).to(dtype)
