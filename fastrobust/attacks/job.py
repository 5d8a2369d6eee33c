"""One search's settings, and its result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fastrobust.attacks.goals import Goal, Misclassify, Separate
from fastrobust.engine.network import Network
from fastrobust.engine.taps import Layer
from fastrobust.threats.base import Threat, span
from fastrobust.threats.lp import Linf, is_fused


@dataclass(frozen=True)
class Job:
    """Projected gradient ascent on one goal within one threat. `PGD` describes the settings.

    Attributes:
        rivals: Run once against each of this many wrong classes, the likeliest first.
        widen: For a built-in lp ball, begin with this many times the radius and shrink to it. That
            reaches what lies beyond a flat region. Only points in the true ball count.
        penalized: Whether the threat's penalty applies.
    """

    goal: Goal
    threat: Threat
    steps: int
    step_size: float | None = None
    schedule: str = "constant"
    random_start: bool = True
    restarts: int = 1
    keep: str = "last"
    pixels: tuple[int, int] | None = None
    rivals: int = 0
    widen: float = 1.0
    rule: str = "step"
    penalized: bool = True

    watches: ClassVar[bool] = False  # Whether its moves depend on the scores.

    @property
    def lanes(self) -> int:
        """The most images per sample in one pass."""
        return self.goal.lanes

    @property
    def runs(self) -> int:
        return self.restarts * max(self.rivals, 1)

    @property
    def passes(self) -> int:
        return self.lanes * self.iterates * self.runs

    def attempts(self, classes: int) -> list["Job"]:
        """The job of each run. Restarts begin at random, or they would repeat the first."""
        first = [self]
        if self.rivals:
            assert isinstance(self.goal, Misclassify)
            ranks = range(min(self.rivals, classes - 1))
            first = [replace(self, goal=replace(self.goal, rival=rank)) for rank in ranks]
        return first + [replace(job, random_start=True) for job in first] * (self.restarts - 1)

    @property
    def wide_steps(self) -> int:
        return 0 if self.widen == 1 else self.steps * 7 // 10

    def scale(self, step: int) -> float:
        """The factor on a step's radius and size."""
        return (
            self.widen + (1 - self.widen) * step / self.wide_steps
            if step < self.wide_steps
            else 1.0
        )

    @property
    def iterates(self) -> int:
        """How many points the network sees. The last matters only if there is a choice to make."""
        return self.steps + (self.keep == "best" or self.runs > 1 or self.steps == 0)

    def counts(self, step: int) -> bool:
        """Whether the point after this many steps is a candidate for the result."""
        if self.keep == "last":
            return step == self.iterates - 1
        return not 0 < step <= self.wide_steps

    @property
    def recordable(self) -> bool:
        """A threat's own class must opt in to CUDA graphs, since a subclass may read the host."""
        return is_fused(self.threat) or bool(vars(type(self.threat)).get("recordable"))

    @property
    def structure(self) -> Hashable:
        """What a CUDA graph of this job fixes. In lp, radii and step sizes are among its inputs."""
        if not is_fused(self.threat):
            return self
        lengths = self.lanes, self.steps, self.iterates, self.wide_steps
        return type(self).__name__, self.goal, lengths, self.random_start, self.keep

    @property
    def least_size(self) -> float:
        """The shortest default step: enough in all to go from the centre to past the edge."""
        return 1.25 * span(self.threat) / max(self.steps, 1)

    def size(self, step: int) -> float:
        if step >= self.steps:
            return 0.0
        size = self.step_size
        if size is None:
            share = getattr(self.threat, "step_share", Linf.step_share)
            if isinstance(self.goal, Separate):
                share = getattr(self.threat, "pair_share", share)
            size = max(span(self.threat) * share, self.least_size)
        decay = (1 + math.cos(math.pi * step / self.steps)) / 2 if self.schedule == "cosine" else 1
        return size * decay


class Found(NamedTuple):
    """Each sample's result, with `parameter` and `image` shaped (N, lanes, ...).

    Attributes:
        score: The goal's value, at the last point that the network saw if ``keep="last"``.
        moved: Whether the sample ever had a gradient to follow.
    """

    parameter: Tensor
    image: Tensor
    score: Tensor
    success: Tensor
    moved: Tensor

    @classmethod
    def of(cls, images: Tensor, score: Tensor, success: Tensor, moved: Tensor) -> "Found":
        """One image for each sample, which is its own parameter."""
        lane = images[:, None]
        return cls(lane, lane, score, success, moved)

    def better(self, other: "Found") -> "Found":
        """For each sample, the result that succeeded, or else scored higher; `self` on a tie."""
        higher = (other.score > self.score) | self.score.isnan()
        take = torch.where(other.success == self.success, higher, other.success)

        def choose(mine: Tensor, theirs: Tensor) -> Tensor:
            return torch.where(take.view(-1, *[1] * (mine.ndim - 1)), theirs, mine)

        parameter = choose(self.parameter, other.parameter)
        shared = self.image is self.parameter and other.image is other.parameter
        image = parameter if shared else choose(self.image, other.image)
        score, success = choose(self.score, other.score), self.success | other.success
        return Found(parameter, image, score, success, self.moved | other.moved)


class Procedure(ABC):
    """A search that has a loop of its own, because it waits for the device or is foreign."""

    @property
    @abstractmethod
    def passes(self) -> int:
        """About how many network passes it takes for each sample."""

    @abstractmethod
    def run(self, network: Network, x: Tensor, y: Tensor, keys: Tensor) -> Found:
        """`keys` are each sample's for the noise, on the CPU."""


Search = Job | Procedure


def inner_layers(searches: Sequence[Search]) -> list[Layer]:
    layers = (job.goal.layer for job in searches if isinstance(job, Job))
    return list(dict.fromkeys(layer for layer in layers if layer is not None))
