"""The state of a search's lanes, and how it moves. A lane is one candidate image per sample.

All lp lanes move together in one fused launch. Any other threat moves by its own methods.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrobust.attacks.goals import Separate
from fastrobust.attacks.job import Job
from fastrobust.ops import noise, rows
from fastrobust.threats.base import Noise, direction
from fastrobust.threats.lp import L1, Lp, lp_start, sparsity


def _column(job: Job, width: int, steps: int) -> list[float]:
    threat = job.threat
    assert isinstance(threat, Lp)
    head = [threat.code, threat.eps * job.random_start, isinstance(job.goal, Separate)]
    radii = [threat.eps * job.scale(t) for t in range(steps)]
    sizes = [job.size(t) * job.scale(t) for t in range(steps)]
    counts = [sparsity(width, t / max(job.steps, 1)) for t in range(steps)]
    if isinstance(threat, L1) and job.step_size is None:
        least = job.least_size
        counts = [max(k, int(least / L1.pixel_step)) for k in counts]
        limits = (max(k * L1.pixel_step, least) for k in counts)
        sizes = list(map(min, sizes, limits))
    return [*head, *radii, *sizes, *counts]


def lp_table(jobs: Sequence[Job], width: int) -> Tensor:
    """All the numbers of lp lanes, a column for each lane, as `LpLanes` reads them."""
    steps = max((job.steps for job in jobs), default=0)
    columns = [_column(job, width, steps) for job in jobs for _ in range(job.goal.lanes)]
    table = torch.tensor(columns, dtype=torch.float32, device="cpu")
    return table.view(len(columns), 3 + 3 * steps).T.contiguous()


def _noise(keys: Tensor, on_sphere: Tensor | bool) -> Noise:
    return Noise(keys, noise.row_fraction(keys).clamp(min=on_sphere * 1.0))  # type: ignore[arg-type]


class LpLanes:
    """The lanes of all lp jobs. Those that finish early are at the end, and are dropped."""

    def __init__(self, x: Tensor, keys: Tensor, table: Tensor) -> None:
        table = table[:, :, None].expand(-1, -1, len(x)).flatten(1).contiguous()
        norm, start_radius, on_sphere = table[:3]
        self._radii, self._sizes, counts = table[3:].tensor_split(3)
        self._x, self._norm, self._counts = x, norm.int(), counts.int()
        self.parameter = lp_start(x, self._norm, start_radius, _noise(keys, on_sphere))

    def render(self, count: int) -> Tensor:
        return self.parameter[:count]

    def penalty(self) -> Tensor | None:
        return None

    def move(self, step: int, grad: Tensor) -> Tensor:
        """Step the leading rows along their images' gradient. Return whether each has one."""
        n = len(grad)
        z, x = self.parameter[:n].flatten(1), self._x.flatten(1)
        radii, sizes, counts = self._radii[step, :n], self._sizes[step, :n], self._counts[step, :n]
        z, peak = rows.step(z, x, grad.flatten(1), self._norm[:n], radii, sizes, counts)
        self.parameter = z.view(grad.shape)
        return peak > 0


class ThreatLanes:
    """The lanes of one job whose threat is not a built-in lp ball."""

    def __init__(self, x: Tensor, keys: Tensor, job: Job) -> None:
        self._job, self._threat = job, job.threat
        self._x = torch.cat([x] * job.goal.lanes)
        source = _noise(keys, isinstance(job.goal, Separate)) if job.random_start else None
        self._place(self._threat.start(self._x, source))

    def _place(self, parameter: Tensor) -> None:
        self.parameter = self._threat.project(parameter, self._x).detach().requires_grad_()
        self._image = self._threat.render(self.parameter, self._x).clamp(0, 1)
        penalty = getattr(self._threat, "penalty", None)
        self._penalty = penalty(self.parameter, self._x) if penalty else None

    def render(self, count: int) -> Tensor:
        return self._image.detach()[:count]

    def penalty(self) -> Tensor | None:
        return None if self._penalty is None else self._penalty.detach()

    def move(self, step: int, grad: Tensor) -> Tensor:
        ascent = (self._image * grad).sum() - (0 if self._penalty is None else self._penalty.sum())
        slope = torch.autograd.grad(ascent, self.parameter)[0].nan_to_num(0, 0, 0)
        parameter = self.parameter.detach()
        heading = direction(self._threat, slope, parameter, self._x)
        self._place(parameter + self._job.size(step) * heading)
        return slope.reshape(len(slope), -1).ne(0).any(1)
