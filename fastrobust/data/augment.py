"""Augmentation of whole batches, on their device, with its own draw for each image."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.checks import check_choice

_PAD = 4


def augment(
    x: Tensor, kind: str, generator: torch.Generator, part: tuple[slice, int] | None = None
) -> Tensor:
    """``"crop"`` reflects 4 pixels on each side and crops; ``"flip"`` mirrors half the batch.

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
        x = F.pad(x, (_PAD,) * 4, mode="reflect")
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
    return x.where(side.view(-1, 1, 1, 1) % 2 == 0, x.flip(3)) if "flip" in kind else x


def check_augment(kind: str | Callable | None) -> None:
    if kind is not None and not callable(kind):
        check_choice("augment", kind, ("crop_flip", "crop", "flip"))
