"""Small models, threats and closed forms that several test modules use."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

import fastrobust as fr

BALLS = [fr.Linf(0.05), fr.L2(0.3), fr.L1(0.4)]


def linear(weight, bias=None):
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None)
    layer.weight.data = weight.clone()
    if bias is not None:
        layer.bias.data = bias.clone()
    return nn.Sequential(nn.Flatten(), layer)


def dual_norm(w, threat):
    """The most that <w, offset> can be per unit of radius."""
    order = {fr.Linf: 1, fr.L2: 2, fr.L1: torch.inf}[type(threat)]
    return torch.linalg.vector_norm(w, order, dim=-1)


def greedy_l1(gap, x, eps):
    """The most that <gap, offset> can be within the l1 ball and the box."""
    slope, order = gap.abs().sort(descending=True)
    room = torch.where(gap > 0, 1 - x, x)[:, order]
    return (slope * (eps - room.cumsum(1) + room).clamp(min=0).minimum(room)).sum(1)


def losses(model, z, y):
    with torch.no_grad():
        return F.cross_entropy(model(z), y, reduction="none")


def smooth(classes=5, width=48):
    """A network without kinks, on which a search and its transcription stay close."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(width, 20), nn.Tanh(), nn.Linear(20, classes))
    for weight in model.parameters():
        weight.data *= 3
    return model


def interior(*shape):
    """Images far enough from 0 and 1 that the box does not cut any of BALLS."""
    return 0.45 + 0.1 * torch.rand(shape)


def saturated(*shape):
    return (1.5 * torch.rand(shape) - 0.25).clamp(0, 1)


def with_statistics(model):
    """Give every BatchNorm values that folding could get wrong."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d) and norm.track_running_stats:
            norm.running_mean.normal_(0, 0.2)
            norm.running_var.uniform_(0.5, 2)
            if norm.affine:
                norm.weight.data.uniform_(0.5, 1.5)[0] *= -1
                norm.bias.data.normal_(0, 0.2)
    return model


def small_resnet(preactivation=False):
    return with_statistics(fr.models.ResNet((1, 1), width=16, preactivation=preactivation))


def check_replayed_passes(device):
    """Several passes are made before any runs backwards, and each then does so twice."""
    model = small_resnet().to(device).eval()
    for _ in range(2):
        batches = [saturated(n, 3, 8, 8).to(device).requires_grad_() for n in (8, 5, 8, 7, 6)]
        with fr.engine.state.exact(batches[0].device), fr.accelerate(model) as net:
            outputs = [(net(x), model(x)) for x in batches]
            for x, both in zip(batches, outputs, strict=True):
                torch.testing.assert_close(*both, rtol=0, atol=1e-4)
                for up in torch.randn(2, len(x), 10, device=device):
                    got, want = (torch.autograd.grad(out, x, up, True)[0] for out in both)
                    assert (got - want).norm() < 0.02 * want.norm()
        model.conv1.weight.data.normal_(0, 0.2)
    with torch.inference_mode(), fr.engine.state.exact(x.device), fr.accelerate(model) as net:
        for x in batches[:3]:
            torch.testing.assert_close(net(x), model(x), rtol=0, atol=1e-4)


class Function(nn.Module):
    """A model written as a function of its layers and its input."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def blobs(count, classes=4, side=8):
    """An easy task: each class is its own pattern, plus noise."""
    patterns = torch.rand(classes, 3, side, side, generator=torch.Generator().manual_seed(1))
    y = torch.arange(count) % classes
    return (patterns[y] + 0.1 * torch.randn(count, 3, side, side)).clamp(0, 1), y


@dataclass(frozen=True)
class Tint:
    """A user's threat: one bounded offset for each channel."""

    eps: float

    def start(self, x, noise):
        return x.new_zeros(x.shape[:2]) if noise is None else self.eps * noise.uniform(x.shape[1])

    def project(self, shift, x):
        return shift.clamp(-self.eps, self.eps)

    def render(self, shift, x):
        return (x + shift[:, :, None, None]).clamp(0, 1)

    def check(self, shift, x):
        return shift.abs().amax(1) <= self.eps
