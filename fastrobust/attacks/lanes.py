"""The state of a search's lanes, and how it moves. A lane is one candidate image per sample.

All lanes of plain lp ascent move together in one fused launch. Any other threat has lanes of
its own, and so has any other update rule, which is a `Rule`.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from fastrobust.attacks.goals import Diverge, Misclassify
from fastrobust.attacks.job import Job
from fastrobust.ops import noise, rows
from fastrobust.threats.base import Noise
from fastrobust.threats.lp import FINISH, L1, Lp, lp_start, sparsity

_NUDGE = 1e-3  # How far TRADES moves a typical pixel at the start.
_CYCLE, _LEAP, _SETTLED = 10, 2.5, 0.3  # Steps; radii in a first step; the last steps' share of it.
_GOLDEN = (5**0.5 - 1) / 2


def part(values: Tensor, start: int, stop: int) -> Tensor:
    """A run of rows. Taking all of them, as a single job does at each step, costs nothing."""
    return values[start:stop] if start or stop < values.shape[0] else values


class Lanes(ABC):
    """One or more jobs under way.

    Attributes:
        parameter: A row for each lane and sample.
        candidates: How many rows stand for each of those, until the driver keeps the best.
    """

    parameter: Tensor
    candidates = 1

    def render(self, count: int) -> Tensor:
        """The images of the leading rows."""
        return part(self.parameter, 0, count * self.candidates)

    def keep(self, rows: Tensor) -> None:
        self.parameter, self.candidates = self.parameter.index_select(0, rows), 1

    def rate(self, score: Tensor, success: Tensor) -> tuple[Tensor, Tensor]:
        """What the goal's value at the present point is worth as a result."""
        return score, success

    def weigh(self, ascent: Tensor, logits: Tensor) -> Tensor:
        """The goal's gradient at the logits, for lanes to which its scale matters."""
        return ascent

    def allowed(self, parameter: Tensor) -> Tensor:
        """A result's parameter within the threat, for lanes whose points may lie outside it."""
        return parameter

    @abstractmethod
    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        """Step the leading rows along their images' gradient. Return 0 for each that has none.

        Args:
            score: The goal's value for each sample, if the job `watches`.
        """


class Rule(Job, ABC):
    """A job whose steps are not plain ascent."""

    watches = True

    @property
    def structure(self) -> Hashable:
        return super().structure, type(self.threat)

    def table(self, width: int) -> Tensor:
        """All its numbers, on the CPU. They are inputs of a CUDA graph, and not fixed in it."""
        return torch.zeros(0, device="cpu")

    @abstractmethod
    def begin(self, x: Tensor, keys: Tensor, table: Tensor) -> Lanes: ...


def _sparse_step(job: Job, width: int, step: int) -> tuple[float, int]:
    """The length of an l1 step, and how many pixels it moves.

    Default lengths come in cycles: a leap finds a new set of pixels, and ever shorter steps settle
    on it. Steps of one length, or that only shrink, stay in the first set that they meet.
    """
    scale, progress = job.scale(step), step / max(job.steps, 1)
    size, count = job.size(step) * scale, sparsity(width * scale, progress)
    if job.pixels:  # The golden ratio covers the range evenly in any number of steps.
        low, high = job.pixels
        count = low + int((step * _GOLDEN + 0.5) % 1 * (high - low + 1))
    if job.step_size is None:
        count = count if job.pixels else max(count, int(job.least_size / _SETTLED))
        fall = 0.1 ** (step % _CYCLE / (_CYCLE - 1)) if progress < FINISH else _SETTLED
        size = max(min(_LEAP * size, count) * fall, min(job.least_size, size))
    return size, min(count, width)


def _column(job: Job, width: int, steps: int) -> list[float]:
    threat = job.threat
    assert isinstance(threat, Lp)
    start = threat.eps * job.random_start
    if isinstance(job.goal, Diverge):
        start = min(start, _NUDGE * width ** (1 / threat.order))
    radii = [threat.eps * job.scale(t) for t in range(steps)]
    sizes, counts = [job.size(t) * job.scale(t) for t in range(steps)], [1] * steps
    for t in range(job.steps) if isinstance(threat, L1) else ():
        sizes[t], counts[t] = _sparse_step(job, width, t)
    return [threat.code, start, not isinstance(job.goal, Misclassify), *radii, *sizes, *counts]


def lp_table(jobs: Sequence[Job], width: int) -> Tensor:
    """All the numbers of lp lanes, a column for each lane, as `LpLanes` reads them."""
    steps = max((job.steps for job in jobs), default=0)
    columns = [_column(job, width, steps) for job in jobs for _ in range(job.goal.lanes)]
    table = torch.tensor(columns, dtype=torch.float32, device="cpu")
    return table.view(len(columns), 3 + 3 * steps).T.contiguous()


def has_slope(grad: Tensor) -> Tensor:
    return grad.reshape(len(grad), -1).abs().nan_to_num_(0, 0, 0).amax(1) > 0


def start_noise(keys: Tensor, on_sphere: Tensor | bool) -> Noise:
    return Noise(keys, noise.row_fraction(keys).clamp(min=on_sphere * 1.0))  # type: ignore[arg-type]


class LpLanes(Lanes):
    """The lanes of all lp jobs. Those that finish early are at the end, and are dropped."""

    def __init__(self, x: Tensor, keys: Tensor, table: Tensor, scale: Tensor | None = None) -> None:
        factor = 1 if scale is None else scale.repeat(table.shape[1])
        table = table[:, :, None].expand(-1, -1, len(x)).flatten(1).contiguous()
        norm, start_radius, on_sphere = table[:3]
        radii, sizes, counts = table[3:].tensor_split(3)
        start_radius, radii, sizes = (t * factor for t in (start_radius, radii, sizes))
        self._x, self._norm = x.flatten(1), norm.int()
        self._steps = list(zip(*(t.unbind() for t in (radii, sizes, counts.int())), strict=True))
        self.parameter = lp_start(x, self._norm, start_radius, start_noise(keys, on_sphere))

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        count = grad.shape[0]
        z, *numbers = (part(t, 0, count) for t in (self.parameter, self._norm, *self._steps[step]))
        z, peak = rows.step(z.flatten(1), self._x, grad.flatten(1), *numbers)
        self.parameter = z.view_as(grad)
        return peak
