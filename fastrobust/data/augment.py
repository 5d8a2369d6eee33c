"""Augmentation of whole batches, on their device, with its own draw for each image."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.checks import check_choice

_PAD, _DEGREES = 4, 15
KINDS = "crop_flip", "crop", "flip", "zero_crop_flip", "zero_crop_flip_rotate"


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    """About the centre, to the nearest pixel, with black corners."""
    cos, sin, aspect = angles.cos(), angles.sin(), x.shape[2] / x.shape[3]
    rows = cos, -sin * aspect, 0 * cos, sin / aspect, cos, 0 * cos
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, "nearest", align_corners=False)


def augment(
    x: Tensor, kind: str, generator: torch.Generator, part: tuple[slice, int] | None = None
) -> Tensor:
    """``"crop"`` reflects 4 pixels on each side and crops; ``"flip"`` mirrors half the batch.

    ``"zero"`` pads with black instead, and ``"rotate"`` turns by up to 15 degrees either way.

    Args:
        part: Where `x` lies in a larger batch, and that batch's size.
    """
    if x.ndim != 4 or ("crop" in kind and min(x.shape[2:]) <= _PAD):
        raise ValueError(
            f"augment={kind!r} needs images (N, C, H, W), with sides over {_PAD} pixels for a "
            f"crop, but these are {tuple(x.shape)}."
        )
    (count, channels, height, width), device = x.shape, x.device
    own, total = part or (slice(None), count)
    draws = torch.randint(2 * (2 * _PAD + 1), (3, total, 1), generator=generator, device="cpu")
    top, left, side = draws[:, own].to(device, non_blocking=True)
    if "crop" in kind:
        x = F.pad(x, (_PAD,) * 4, mode="constant" if "zero" in kind else "reflect")
        rows, columns = (
            top // 2 + torch.arange(height, device=device),
            left // 2 + torch.arange(width, device=device),
        )
        places = (rows[:, :, None] * x.shape[3] + columns[:, None]).view(count, 1, -1)
        x = (
            x.flatten(2)
            .gather(2, places.expand(-1, channels, -1))
            .view(count, channels, height, width)
        )
    x = x.where(side.view(-1, 1, 1, 1) % 2 == 0, x.flip(3)) if "flip" in kind else x
    if "rotate" in kind:
        turns = 2 * torch.rand(total, generator=generator, device="cpu")[own] - 1
        x = _rotated(x, (_DEGREES * turns).deg2rad().to(device, non_blocking=True))
    return x


def check_augment(kind: str | Callable | None) -> None:
    if kind is not None and not callable(kind):
        check_choice("augment", kind, KINDS)
