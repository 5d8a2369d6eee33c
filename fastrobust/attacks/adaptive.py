"""The update rules of APGD, in which each sample has a step size of its own.

They are from Croce and Hein: 2020 for l-infinity and l2, and 2021 for l1.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrobust.attacks.job import Job
from fastrobust.attacks.lanes import Lanes, Rule, start_noise
from fastrobust.ops import rows
from fastrobust.threats.lp import FINISH, L1, Lp, lp_start, sparsity

_MOMENTUM = 0.25
_RISING_SHARE = 0.75
_PHASED_STEPS = 50  # From this many steps, an l1 search starts in wider balls.


def _where(mask: Tensor, these: Tensor, those: Tensor) -> Tensor:
    return torch.where(mask[:, None], these, those)


class _Adaptive(Lanes):
    """Rows that remember their best point, and the gradient there."""

    def __init__(self, x: Tensor, table: Tensor, job: Job) -> None:
        assert isinstance(job.threat, Lp)
        self._job, self._x = job, x.flatten(1)
        self.parameter = torch.cat([x] * job.goal.lanes)
        self._eps, self._first_size = table[:, None].expand(-1, len(self.parameter)).contiguous()
        self._norm = torch.full_like(self._eps, job.threat.code, dtype=torch.int32)
        self._count, self._size = torch.ones_like(self._norm), self._first_size
        self._best = self._best_grad = self.parameter.flatten(1)
        self._best_score = torch.full_like(self._eps, -torch.inf)

    def _remember(self, grad: Tensor, score: Tensor | None, afresh: bool) -> Tensor:
        """Note the present point. Return its score for each row."""
        assert score is not None
        score = score.nan_to_num(-torch.inf).repeat(self._job.goal.lanes)
        z = self.parameter.flatten(1)
        if afresh:
            self._best, self._best_grad, self._best_score = z, grad, score
        else:
            better = score > self._best_score
            self._best = _where(better, z, self._best)
            self._best_grad = _where(better, grad, self._best_grad)
            self._best_score = self._best_score.maximum(score)
        return score

    def _step(self, z: Tensor, grad: Tensor, eps: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        z, peak = rows.step(z, self._x, grad, self._norm, eps, size, self._count)
        return z, peak > 0

    def _project(self, z: Tensor, eps: Tensor) -> Tensor:
        return self._step(z, z, eps, torch.zeros_like(eps))[0].view(self.parameter.shape)


def checkpoints(steps: int) -> dict[int, int]:
    """The steps after which a step size may be halved, each with the length of its window."""
    window, shrink, least = (max(steps * share // 100, 1) for share in (22, 3, 6))
    windows, step = {}, window
    while step < steps:
        windows[step], window = window, max(window - shrink, least)
        step += window
    return windows


class _Momentum(_Adaptive):
    """A row halves its step, and returns to its best point, when its score stops rising."""

    def __init__(self, x: Tensor, keys: Tensor, table: Tensor, job: Job) -> None:
        super().__init__(x, table, job)
        if job.random_start:
            self.parameter = lp_start(x, self._norm, self._eps, start_noise(keys, True))
        self._windows, self._previous = checkpoints(job.steps), self.parameter.flatten(1)
        self._rises = torch.zeros_like(self._norm)
        self._halved = torch.ones_like(self._norm, dtype=torch.bool)
        self._score = self._checked_score = self._best_score

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        z, grad = self.parameter.flatten(1), grad.flatten(1)
        score = self._remember(grad, score, afresh=not step)
        self._rises, self._score = self._rises + (score > self._score) * bool(step), score
        if step in self._windows:
            stalled = ~self._halved & (self._best_score <= self._checked_score)
            self._halved = stalled | (self._rises <= _RISING_SHARE * self._windows[step])
            self._size = torch.where(self._halved, self._size / 2, self._size)
            z = _where(self._halved, self._best, z)
            grad = _where(self._halved, self._best_grad, grad)
            self._rises, self._checked_score = torch.zeros_like(self._rises), self._best_score
        ahead, moved = self._step(z, grad, self._eps, self._size)
        if step:
            blend = ahead.lerp_(z, _MOMENTUM).add_(z - self._previous, alpha=_MOMENTUM)
            ahead = self._project(blend, self._eps)
        self._previous, self.parameter = z, ahead.view(self.parameter.shape)
        return moved


class _Sparse(_Adaptive):
    """A row's step is as sparse as its best point, and shrinks unless that point grows sparser."""

    def __init__(self, x: Tensor, keys: Tensor, table: Tensor, job: Job) -> None:
        super().__init__(x, table, job)
        self._centres, width = self.parameter.flatten(1), x[0].numel()
        if job.random_start:
            noise = start_noise(keys, True).normal(width)
            self.parameter = self._project(self._centres + noise, self._eps)
        self._count = torch.full_like(self._norm, max(width // (5 if job.random_start else 20), 1))
        self._support = torch.full_like(self._norm, width)
        wide = job.wide_steps
        edges = [0, wide // 2 + 1, wide + 1, job.steps] if wide else [0, job.steps]
        self._phases = [range(*pair) for pair in itertools.pairwise(edges)]

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        number, phase = next((n, phase) for n, phase in enumerate(self._phases) if step in phase)
        factor, done = len(self._phases) - number, step - phase.start
        z, grad = self.parameter.flatten(1), grad.flatten(1)
        self._remember(grad, score, afresh=not done)
        if factor > 1 and step == phase[-1]:  # On to a smaller ball.
            self.parameter = self._project(self._best, self._eps * (factor - 1))
            return torch.zeros_like(self._norm, dtype=torch.bool)
        eps, full = self._eps * factor, self._first_size * factor
        if step and not done % max(len(phase) * 4 // 100, 1):
            support = (self._best != self._centres).sum(1, dtype=torch.int32)
            sparser = (support < 0.95 * self._support) | (not done)
            self._size = torch.where(sparser, full, (self._size / 1.5).maximum(full / 10))
            z, grad = _where(sparser, self._best, z), _where(sparser, self._best_grad, grad)
            self._support, self._count = support, (support * 2 // 3).clamp(min=1)
        if (
            self._job.wide_steps and (progress := step / self._job.steps) >= FINISH
        ):  # To reach a corner.
            self._count = self._count.clamp(max=sparsity(z.shape[1], progress))
        self._size = self._size if step else full
        z, moved = self._step(z, grad, eps, self._size)
        self.parameter = z.view(self.parameter.shape)
        return moved


@dataclass(frozen=True)
class Adaptive(Rule):
    """APGD. `step_size` is the first one."""

    @property
    def wide_steps(self) -> int:
        phased = isinstance(self.threat, L1) and self.steps >= _PHASED_STEPS
        return self.steps * 6 // 10 if phased else 0

    def size(self, step: int) -> float:
        default = self.threat.eps * (1 if isinstance(self.threat, L1) else 2)
        return default if self.step_size is None else self.step_size

    def table(self, width: int) -> Tensor:
        return torch.tensor([self.threat.eps, self.size(0)], dtype=torch.float32, device="cpu")

    def begin(self, x: Tensor, keys: Tensor, table: Tensor) -> Lanes:
        return (_Sparse if isinstance(self.threat, L1) else _Momentum)(x, keys, table, self)
