"""PGD in l1, l2 and l-infinity, and MSD, as an expert would write them in plain PyTorch.

They are given fastrobust's radii, step sizes and sparsities, so both sides run one algorithm.
"""

import torch
from torch.nn import functional as F

from benchmarks.baselines import TunedSearch, sign_step


def project_l1(z, x, eps):
    """The exact projection within the box, from one sort of each row's kinks."""
    offset = z - x
    want, room = offset.abs(), torch.where(offset > 0, 1 - x, x)
    kinks, order = torch.cat([want, (want - room).clamp(min=0)], 1).sort(descending=True)
    slope = torch.where(order < x.shape[1], 1.0, -1.0).cumsum(1)[:, :-1]
    length = (slope * -kinks.diff()).cumsum(1)
    segment = (length <= eps).sum(1, keepdim=True).clamp(max=length.shape[1] - 1)
    excess = length.gather(1, segment) - eps
    shrink = kinks.gather(1, segment + 1) + excess / slope.gather(1, segment)
    return x + offset.sign() * (want - shrink.where(excess > 0, 0)).clamp(min=0).minimum(room)


def l2_step(z, x, grad, eps, size):
    offset = z + size * F.normalize(grad, eps=1e-30) - x
    return (x + offset * (eps / offset.norm(dim=1, keepdim=True)).clamp(max=1)).clamp(0, 1)


def sparse_step(z, grad, size, k):
    free = grad.where(torch.where(grad > 0, z < 1, z > 0), 0).abs()
    threshold = free.topk(k, sorted=False).values.amin(1, keepdim=True)
    return z + size / k * grad.sign() * (grad.abs() >= threshold)


class TunedLanes(TunedSearch):
    """Three PGD attacks on flat images.

    Args:
        table: fastrobust's numbers for its l1, l2 and l-infinity lanes.
    """

    def __init__(self, model, table, dtype, *, compiled, joined, chunk):
        steps = len(table) // 3 - 1
        super().__init__(
            model, None, None, steps, dtype, compiled=False, joined=joined, chunk=chunk
        )
        self.radii, self.sizes, counts = table[3:].to(next(model.parameters()).device).chunk(3)
        self.counts = counts[:, 0].int().tolist()

        def losses(z, y):
            z = z.view(-1, *self.shape).to(dtype, memory_format=torch.channels_last)
            return F.cross_entropy(self.net(z).float(), y, reduction="none")

        wrap = torch.compile(dynamic=False) if compiled else lambda function: function
        self.losses, self.l1, self.l2, self.linf = map(
            wrap, (losses, project_l1, l2_step, sign_step)
        )

    def gradient(self, z, y):
        z = z.detach().requires_grad_()
        losses = self.losses(z, y)
        return torch.autograd.grad(losses.sum(), z)[0]

    def moves(self, step, points, x, grads):
        eps, size = self.radii[step], self.sizes[step]
        return [
            self.l1(sparse_step(points[0], grads[0], size[0], self.counts[step]), x, eps[0]),
            self.l2(points[1], x, grads[1], eps[1], size[1]),
            self.linf(points[2], x, grads[2], eps[2], size[2]),
        ]

    def points(self, x, y):
        self.shape, x, eps = x.shape[1:], x.flatten(1), self.radii[-1]
        spikes = torch.empty_like(x).exponential_() * torch.randn_like(x).sign()
        headings = F.normalize(spikes, 1) * eps[0], F.normalize(torch.randn_like(x)) * eps[1]
        points = [(x + torch.rand_like(x[:, :1]) * heading).clamp(0, 1) for heading in headings]
        points.append((x + eps[2] * (2 * torch.rand_like(x) - 1)).clamp(0, 1))
        for step in range(self.steps):
            if self.joined:
                grads = self.gradient(torch.cat(points), y.repeat(3)).chunk(3)
            else:
                grads = [self.gradient(z, y) for z in points]
            points = self.moves(step, points, x, grads)
        return [z.view(-1, *self.shape) for z in points]


class TunedMSD(TunedLanes):
    """Four forward passes and one backward per step, keeping each sample's best point."""

    def points(self, x, y):
        self.shape, x = x.shape[1:], x.flatten(1)
        z, best, highest = x, x, torch.zeros_like(x[:, 0])
        samples = torch.arange(len(x), device=x.device)
        for step in range(self.steps):
            candidates = torch.stack(self.moves(step, [z] * 3, x, [self.gradient(z, y)] * 3))
            with torch.no_grad():
                if self.joined:
                    losses = self.losses(candidates.flatten(0, 1), y.repeat(3)).view(3, -1)
                else:
                    losses = torch.stack([self.losses(each, y) for each in candidates])
            loss, choice = losses.max(0)
            z = candidates[choice, samples]
            best, highest = z.where((loss > highest)[:, None], best), highest.maximum(loss)
        return [best.view(-1, *self.shape)]


def as_in_the_paper(search):
    """The same attacks one after another, in eager fp32 on the model as it is, in eval mode."""

    def losses(z, y):
        return F.cross_entropy(search.model(z.view(-1, *search.shape)), y, reduction="none")

    def run(x, y):
        training, search.losses = search.model.training, losses
        search.model.eval()
        points = search.points(x, y)
        search.model.train(training)
        return points

    return run
