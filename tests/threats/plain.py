"""StAdv and ReColorAdv as their authors describe them, in plain PyTorch and with none of ours."""

import itertools

import torch
from torch.nn import functional as F

TO_XYZ = [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9504]]
TO_RGB = [[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.2040, 1.0570]]
NODES = (16, 32, 32)


def smoothness(field):
    """For a field (N, *sites, planes). Each edge counts twice."""
    gaps = (field.diff(dim=axis) for axis in range(1, field.ndim - 1))
    return sum(2 * (gap.square().sum(-1) + 1e-10).sqrt().flatten(1).sum(1) for gap in gaps)


def margin(logits, y):
    own = logits.gather(1, y[:, None])[:, 0]
    return logits.scatter(1, y[:, None], -torch.inf).amax(1) - own


def identity_grid(x):
    eye = torch.eye(2, 3, dtype=x.dtype, device=x.device)[None]
    return F.affine_grid(eye, (1, *x.shape[1:]), align_corners=False)


def warp(x, flow):
    return F.grid_sample(x, identity_grid(x) + flow, align_corners=False)


class Flow:
    def __init__(self, x, eps):
        self.x, self.eps, self.tau, self.grid = x, eps, 0.0025 / eps, identity_grid(x)
        self.zero = x.new_zeros(len(x), *x.shape[2:], 2)

    def render(self, flow):
        return F.grid_sample(self.x, self.grid + flow, align_corners=False)

    def project(self, flow):
        return ((self.grid + flow).clamp(-1, 1) - self.grid).clamp(-self.eps, self.eps)


def _times(matrix, planes):
    return [
        sum(weight * plane for weight, plane in zip(row, planes, strict=True)) for row in matrix
    ]


def to_luv(rgb):
    """Colours are in the last dimension."""
    linear = torch.where(rgb < 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    x, y, z = _times(TO_XYZ, linear.unbind(-1))
    total, root = x + 15 * y + 3 * z + 1e-10, y.clamp(min=1e-10) ** (1 / 3)
    light = torch.where(y < (6 / 29) ** 3, (29 / 3) ** 3 * y, 116 * root - 16)
    u, v = 13 * light * (4 * x / total - 0.1978), 13 * light * (9 * y / total - 0.4683)
    return torch.stack([light / 100, (u + 100) / 200, (v + 100) / 200], -1)


def to_rgb(luv):
    light, u, v = luv[..., 0] * 100, luv[..., 1] * 200 - 100, luv[..., 2] * 200 - 100
    u, v = u / (13 * light + 1e-10) + 0.1978, v / (13 * light + 1e-10) + 0.4683
    y = torch.where(light <= 8, (3 / 29) ** 3 * light, ((light + 16) / 116) ** 3)
    xyz = 9 * u * y / (4 * v + 1e-10), y, (12 - 3 * u - 20 * v) * y / (4 * v + 1e-10)
    linear = torch.stack(_times(TO_RGB, [plane.clamp(0, 1.1) for plane in xyz]), -1)
    curved = 1.055 * linear.clamp(min=1e-10) ** (1 / 2.4) - 0.055
    return torch.where(linear < 0.0031308, 12.92 * linear, curved).clamp(0, 1)


class Lattice:
    """Its parameter is the lattice less the identity, (N, 16, 32, 32, 3)."""

    def __init__(self, x, eps):
        self.shape, self.eps, self.tau = x.shape, eps, 0.0036 / eps
        axes = [torch.linspace(0, 1, n, dtype=x.dtype, device=x.device) for n in NODES]
        self.identity = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        self.zero = x.new_zeros(len(x), *NODES, 3)
        last = x.new_tensor(NODES) - 1
        place = to_luv(x.flatten(2).transpose(1, 2)) * last
        nodes, weights = [], []
        for corner in map(x.new_tensor, itertools.product((0, 1), repeat=3)):
            i, j, k = (place.floor() + corner).clamp(min=0).minimum(last).long().unbind(-1)
            nodes.append((i * 32 + j) * 32 + k)
            weights.append((1 - (place - place.floor() - corner).abs()).prod(-1))
        self.nodes = torch.cat(nodes, 1)[..., None].expand(-1, -1, 3)
        self.weights = torch.stack(weights, 1)[..., None]

    def render(self, offsets):
        corners = (self.identity + offsets).flatten(1, 3).gather(1, self.nodes)
        colours = (corners.unflatten(1, (8, -1)) * self.weights).sum(1)
        return to_rgb(colours).transpose(1, 2).reshape(self.shape)

    def project(self, offsets):
        inside = to_luv(to_rgb((self.identity + offsets).clamp(0, 1)))
        return (inside - self.identity).clamp(-self.eps, self.eps)


def attack(model, space, y, lr, steps=100):
    """One run of Adam on the margin less the smoothness. It returns the last iterate."""
    parameter = space.project(space.zero).requires_grad_()
    adam = torch.optim.Adam([parameter], lr, maximize=True)
    for _ in range(steps):
        goal = margin(model(space.render(parameter)), y) - space.tau * smoothness(parameter)
        (parameter.grad,) = torch.autograd.grad(goal.sum(), parameter)
        adam.step()
        parameter.data = space.project(parameter.data)
    return space.render(parameter).detach()
