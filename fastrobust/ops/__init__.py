"""Fused operations on images. Each runs as C++, as Triton or as its PyTorch twin.

The functions here check their arguments' shapes. The library itself calls the row and layer
operations in the submodules, which trust their callers.
"""

from typing import Protocol

import torch
from torch import Tensor

from fastrobust.checks import check_count
from fastrobust.ops import rows

__all__ = ["project", "step", "topk"]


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


def step(z: Tensor, x: Tensor, grad: Tensor, threat: _Ball, size: float, *, k: int = 1) -> Tensor:
    """One ascent step from `z` along `grad`, projected into the lp `threat` around `x`.

    Args:
        size: The step's length in the threat's norm.
        k: How many pixels an l1 step moves.
    """
    _check(threat, z, x=x, grad=grad)
    count = _counts(k, z)
    flat, x, grad = (t.detach().flatten(1) for t in (z, x, grad))
    norm, eps = torch.full_like(count, threat.code), z.new_full((len(z),), threat.eps)
    return rows.step(flat, x, grad, norm, eps, torch.full_like(eps, size), count)[0].view(z.shape)


def project(z: Tensor, x: Tensor, threat: _Ball) -> Tensor:
    """Bring `z` into the lp `threat` around `x` and into [0, 1].

    For l-infinity and l1 this is the nearest such image. For l2 it scales, then clips.
    """
    return step(z, x, z, threat, 0.0)


def topk(scores: Tensor, k: int) -> Tensor:
    """The k-th largest magnitude in each sample of a batch, found without sorting."""
    return rows.topk(scores.detach().flatten(1), _counts(k, scores))
