import pytest
import torch
from torch.nn import functional as F

from fastrobust.data.augment import augment


@pytest.mark.parametrize(
    ("kind", "shifts", "flips"), [("crop_flip", 9, 2), ("crop", 9, 1), ("flip", 1, 2)]
)
def test_gives_every_reflected_crop_and_flip_and_nothing_else(kind, shifts, flips, device):
    image = torch.rand(1, 2, 6, 7)
    padded = F.pad(image, (shifts // 2,) * 4, mode="reflect")
    crops = [padded[..., i : i + 6, j : j + 7] for i in range(shifts) for j in range(shifts)]
    want = torch.cat(crops + [crop.flip(3) for crop in crops] * (flips - 1))
    got = augment(image.expand(3000, -1, -1, -1).to(device), kind, torch.Generator().manual_seed(0))
    assert torch.equal(got.cpu().unique(dim=0), want.unique(dim=0))


def test_flat_inputs_are_refused():
    with pytest.raises(ValueError, match=r"needs images \(N, C, H, W\)"):
        augment(torch.rand(2, 9), "flip", torch.Generator())


def test_zero_padding_and_rotation():
    x, generator = torch.ones(200, 1, 32, 48), torch.Generator().manual_seed(0)
    cropped = augment(x, "zero_crop_flip", generator).sum((1, 2, 3))
    assert (cropped.min(), cropped.max()) == (28 * 44, 32 * 48)
    x[:, :, :15], x[:, :, 17:] = 0, 0
    line = augment(x, "zero_crop_flip_rotate", generator)[:, 0]
    left, right = ((line[..., n] * torch.arange(32)).sum(1) / line[..., n].sum(1) for n in (9, 39))
    degrees = ((right - left) / 30).atan().rad2deg()
    assert -17 < degrees.min() < -13 < 13 < degrees.max() < 17
