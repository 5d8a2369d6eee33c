"""ReColor's colour space and lattice, and its fused step.

Colours are (N, 3, ...), in sRGB or in CIELUV scaled to (L / 100, (u + 100) / 200, (v + 100) / 200).
A lattice is given by each node's offset from the identity, (N, 3, 16, 32, 32).
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastrobust.ops import field
from fastrobust.ops.backend import FusedStep

NODES = 16, 32, 32
# The last entry is usually 0.9505. This is the figure in Laidlaw and Feizi's code.
_TO_XYZ = (0.4124, 0.3576, 0.1805), (0.2126, 0.7152, 0.0722), (0.0193, 0.1192, 0.9504)
_TO_RGB = (3.2406, -1.5372, -0.4986), (-0.9689, 1.8758, 0.0415), (0.0557, -0.2040, 1.0570)
_WHITE_U, _WHITE_V, _DARK_SLOPE, _TINY = 0.1978, 0.4683, (29 / 3) ** 3, 1e-10


def _mix(matrix: Sequence[Sequence[float]], planes: Sequence[Tensor]) -> list[Tensor]:
    return [(a * planes[0]).add(planes[1], alpha=b).add(planes[2], alpha=c) for a, b, c in matrix]


def _from_linear(rgb: Tensor) -> Tensor:
    x, y, z = _mix(_TO_XYZ, rgb.unbind(1))
    total = x + 15 * y + 3 * z + _TINY
    light = torch.where(y < (6 / 29) ** 3, _DARK_SLOPE * y, 116 * y ** (1 / 3) - 16)
    u, v = 13 * light * (4 * x / total - _WHITE_U), 13 * light * (9 * y / total - _WHITE_V)
    return torch.stack([light / 100, u / 200 + 0.5, v / 200 + 0.5], 1)


def _to_linear(luv: Tensor) -> Tensor:
    light, u, v = luv.unbind(1)
    light = 100 * light
    scale = 13 * light + _TINY
    u, v = (200 * u - 100) / scale + _WHITE_U, (200 * v - 100) / scale + _WHITE_V
    y = torch.where(light <= 8, light / _DARK_SLOPE, ((light + 16) / 116) ** 3)
    per = y / (4 * v + _TINY)
    xyz = [field.clip(plane, 0, 1.1) for plane in (9 * u * per, y, (12 - 3 * u - 20 * v) * per)]
    return field.clip(torch.stack(_mix(_TO_RGB, xyz), 1), 0, 1)


def to_luv(rgb: Tensor) -> Tensor:
    return _from_linear(torch.where(rgb < 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4))


def to_rgb(luv: Tensor) -> Tensor:
    linear = _to_linear(luv)
    curved = 1.055 * (linear.clamp(min=_TINY).log() / 2.4).exp() - 0.055
    return torch.where(linear < 0.0031308, 12.92 * linear, curved)


def identity(like: Tensor) -> Tensor:
    axes = (torch.arange(n, device=like.device, dtype=like.dtype) / (n - 1) for n in NODES)
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def confine(offsets: Tensor, eps: float) -> Tensor:
    """Bring each node into sRGB's gamut, and then within `eps` of where it belongs."""
    home = identity(offsets)
    return (_from_linear(_to_linear((home + offsets).clamp(0, 1))) - home).clamp(-eps, eps)


class Cells(NamedTuple):
    """Where the pixels of a batch lie in the lattice, which depends on nothing but the images.

    Attributes:
        colours: Theirs in CIELUV, brought into the lattice, (N, 3, pixels).
        nodes: The corners of each one's cell, (N, 1, 8 * pixels).
        weights: Those corners' shares, (N, 1, 8, pixels).
    """

    colours: Tensor
    nodes: Tensor
    weights: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Cells":
        colours, axes = to_luv(x.flatten(2)).clamp(0, 1), []
        for plane, count in zip(colours.unbind(1), NODES, strict=True):
            low = (place := plane * (count - 1)).floor().clamp(max=count - 2)
            axes.append([(low.long(), 1 - (place - low)), (low.long() + 1, place - low)])
        nodes, weights = [], []
        for (i, a), (j, b), (k, c) in itertools.product(*axes):
            nodes.append((i * NODES[1] + j) * NODES[2] + k)
            weights.append(a * b * c)
        return cls(colours, torch.cat(nodes, 1)[:, None], torch.stack(weights, 1)[:, None])

    def paint(self, offsets: Tensor) -> Tensor:
        """The pixels (N, 3, pixels) in sRGB, differentiable in the lattice."""
        corners = offsets.flatten(2).gather(2, self.nodes.expand(-1, 3, -1))
        return to_rgb(self.colours + (corners.unflatten(2, (8, -1)) * self.weights).sum(2))


@FusedStep
def lattice_step(
    offsets: Tensor, slope: Tensor, moments: Tensor, update: field.Update
) -> tuple[Tensor, Tensor]:
    """The next lattice and moments, from the gradient of the goal alone."""
    offsets, moments = field.ascend(offsets, slope, moments, update)
    return confine(offsets, update.eps), moments
