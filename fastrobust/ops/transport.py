"""Transport plans within a 5 x 5 window, and the fused trial of their projection.

A plan is (R, 25, H, W): for one channel of an image, the mass that each pixel sends to each place
of its window, in reading order. Place 12 is the pixel itself.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.ops.backend import FusedSites

SIDE, PLACES, HOME = 5, 25, 12


def distances(like: Tensor) -> Tensor:
    """In pixels, (25, 1, 1)."""
    steps = torch.arange(SIDE, device=like.device, dtype=like.dtype) - SIDE // 2
    return steps.hypot(steps[:, None]).view(PLACES, 1, 1)


def arrivals(plan: Tensor) -> Tensor:
    """The mass (R, H, W) that each pixel receives. What leaves the image is lost."""
    return F.fold(plan.flatten(2), plan.shape[2:], SIDE, padding=SIDE // 2)[:, 0]


def at_destinations(values: Tensor) -> Tensor:
    """From (R, H, W), the value at each place of each pixel's window, or 0 outside the image."""
    return F.unfold(values[:, None], SIDE, padding=SIDE // 2).unflatten(2, values.shape[1:])


@FusedSites
def transport(wish: Tensor, mass: Tensor, price: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
    """The plan nearest to `wish` less `price` (R,) times the distances, that moves `mass`.

    Returns:
        The plan, which is empty unless `keep`, and its cost at each pixel.
    """
    value = wish - price.view(-1, 1, 1, 1) * distances(wish)
    value = value.where(at_destinations(torch.ones_like(mass[:1])) > 0, -torch.inf)
    value = value - value.amax(1, keepdim=True)
    counts = torch.arange(1, PLACES + 1, device=wish.device).view(-1, 1, 1)
    levels = (value.sort(1, descending=True).values.cumsum(1) - mass[:, None]) / counts
    plan = (value - levels.amax(1, keepdim=True)).clamp(min=0)
    return plan if keep else plan[:0], (plan * distances(wish)).sum(1)
