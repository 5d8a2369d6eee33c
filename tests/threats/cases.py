"""One of each threat beyond lp, and a small problem that each can solve."""

import pytest
import torch
from torch import nn

import fastrobust as fr
from tests.helpers import saturated


def convnet():
    """Small, with feature maps for LPIPS and with boundaries near the data."""
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 4)).eval()


def problem(count=6):
    model, x = convnet(), saturated(count, 3, 16, 16)
    model[-1].weight.data *= 30
    model[-1].bias.data -= model(x).detach().mean(0)
    return model, x, model(x).argmax(1)


with torch.random.fork_rng([]):
    torch.manual_seed(1)
    FEATURES = convnet()

THREATS = {
    "stadv": fr.StAdv(0.05),
    "recolor": fr.ReColor(0.06),
    "elastic": fr.Elastic(0.5),
    "jpeg": fr.JPEG(0.5),
    "jpeg_l1": fr.JPEG(30, norm="l1"),
    "wasserstein": fr.Wasserstein(0.05),
    "lpips_self": fr.LPIPS(0.3, features="self"),
    "lpips": fr.LPIPS(0.3, features=FEATURES),
}


def each(*names):
    names = names or list(THREATS)
    return pytest.mark.parametrize("threat", [THREATS[name] for name in names], ids=names)
