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
