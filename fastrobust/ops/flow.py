"""The flow warp and the StAdv step, with their twins.

A flow here is planar, (R, 2, H, W), horizontal then vertical, and row r warps ``x[r % N]``. `unit`
is the pixels in one unit of it, along each axis.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.ops import field
from fastrobust.ops.backend import FusedSites, FusedStep

Unit = tuple[float, float]


def grid_unit(x: Tensor) -> Unit:
    """The unit of `grid_sample`, in which the image spans [-1, 1]."""
    return x.shape[3] / 2, x.shape[2] / 2


def _places(flow: Tensor) -> tuple[Tensor, Tensor]:
    columns, rows = (torch.arange(flow.shape[n], device=flow.device) for n in (3, 2))
    return columns, rows[:, None]


def sample(x: Tensor, flow: Tensor, unit: Unit) -> Tensor:
    """The warp in plain operations. Unlike `grid_sample`, it leaves x exactly as it is at 0."""
    pixels = F.pad(x, (1, 1, 1, 1)).flatten(2).repeat(len(flow) // len(x), 1, 1)
    spans, shares = [], []
    for axis, own in enumerate(_places(flow)):
        shift, length = flow[:, axis] * unit[axis], len(own)
        whole = shift.detach().floor()
        first = own + whole.nan_to_num().clamp(-length - 2, length).long()
        spans.append([(first + n).clamp(0, length + 1) for n in (1, 2)])
        shares.append((shift - whole)[:, None])

    def tap(row: Tensor, column: Tensor) -> Tensor:
        index = (row * (x.shape[3] + 2) + column).flatten(1)[:, None]
        return pixels.gather(2, index.expand(-1, x.shape[1], -1)).unflatten(2, x.shape[2:])

    top, bottom = (tap(row, spans[0][0]).lerp(tap(row, spans[0][1]), shares[0]) for row in spans[1])
    return top.lerp(bottom, shares[1])


@FusedSites
def warp(x: Tensor, flow: Tensor, unit: Unit) -> Tensor:
    """Each pixel read bilinearly at its own place plus its flow, with zeros outside the image."""
    return sample(x, flow, unit)


@FusedSites
def warp_gradient(x: Tensor, flow: Tensor, grad: Tensor, unit: Unit) -> Tensor:
    """The flow's gradient. At a whole shift it is the difference to the right, or downwards."""
    with torch.enable_grad():
        flow = flow.detach().requires_grad_()
        return torch.autograd.grad(sample(x, flow, unit), flow, grad)[0]


class _Warp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, flow: Tensor, unit: Unit) -> Tensor:
        ctx.save_for_backward(x, flow)
        ctx.unit = unit
        return warp(x, flow, unit)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        x, flow = ctx.saved_tensors
        if torch.is_grad_enabled():  # For a second derivative.
            (slope,) = torch.autograd.grad(sample(x, flow, ctx.unit), flow, grad, create_graph=True)
            return None, slope, None
        return None, warp_gradient(x, flow, grad, ctx.unit), None


def differentiable_warp(x: Tensor, flow: Tensor, unit: Unit) -> Tensor:
    """The image's own gradient is a scatter, so an `x` that needs one takes the twin."""
    plain = (x.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling()
    return sample(x, flow, unit) if plain else _Warp.apply(x, flow, unit)


def confine(flow: Tensor, unit: Unit, eps: float) -> Tensor:
    """Keep each read within the image's outer edge, and then each component within `eps`."""
    planes = [
        flow[:, axis].clamp((-0.5 - own) / unit[axis], (len(own) - 0.5 - own) / unit[axis])
        for axis, own in enumerate(place.to(flow.dtype) for place in _places(flow))
    ]
    return torch.stack(planes, 1).clamp(-eps, eps)


def _stepped(x: Tensor, flow: Tensor, grad: Tensor, unit: Unit) -> tuple[Tensor, Tensor, Tensor]:
    moved = grad.abs().sum(1).nan_to_num(0, 0, 0).flatten(1).amax(1).sign()
    return flow, sample(x, flow, unit).clamp(0, 1), moved


@FusedStep
def flow_step(
    x: Tensor, flow: Tensor, grad: Tensor, moments: Tensor, unit: Unit, update: field.Update
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A sign step or Adam's, from the warped image's gradient.

    Returns:
        The next flow, its image, 1 for each row that had a gradient, and the next moments.
    """
    flow, moments = field.ascend(flow, warp_gradient.twin(x, flow, grad, unit), moments, update)
    return *_stepped(x, confine(flow, unit, update.eps), grad, unit), moments


@FusedStep
def corner_step(
    x: Tensor, flow: Tensor, grad: Tensor, unit: Unit, update: field.Update
) -> tuple[Tensor, Tensor, Tensor]:
    """Move each pixel towards the best of the nine nearest corners of its bilinear pieces.

    A gradient sees only the piece that the pixel is in, and so stays on the side where it began.
    For a bound of up to a pixel, the best corner is the exact optimum of the linearised goal. It
    has no penalty, and returns what `flow_step` does but for the moments.
    """
    centre = []
    for axis, own in enumerate(_places(flow)):
        most = max(math.ceil(update.eps * unit[axis] - 1e-7) - 1, 0)
        whole = (flow[:, axis] * unit[axis] + 0.5).floor().clamp(-most, most)
        centre.append(whole.clamp(-own, len(own) - 1 - own))
    best, target = torch.full_like(flow[:, :1], -torch.inf), flow
    for down, across in [(0, 0), *itertools.product((-1, 0, 1), repeat=2)]:
        corner = torch.stack([(centre[0] + across) / unit[0], (centre[1] + down) / unit[1]], 1)
        corner = confine(corner, unit, update.eps)
        worth = (sample(x, corner, unit) * grad).sum(1, keepdim=True).nan_to_num(0, 0, 0)
        best, target = best.maximum(worth), corner.where(worth > best, target)
    return _stepped(x, target.clamp(flow - update.size, flow + update.size), grad, unit)
