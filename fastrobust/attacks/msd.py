"""Multi steepest descent (Maini et al., 2020): each step is the best of one in every norm."""

from collections.abc import Sequence, Sized
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.attacks.configured import Adversary, Configured, configure, configure_each, of_kind
from fastrobust.attacks.goals import Goal, Misclassify, Separate
from fastrobust.attacks.job import Job
from fastrobust.attacks.lanes import Lanes, LpLanes, Rule, lp_table
from fastrobust.attacks.pgd import PGD, STEPS, Each
from fastrobust.threats.base import Threat
from fastrobust.threats.lp import check_ball


class _Candidates(LpLanes):
    """A lane for each ball. All of them step from the one point that the driver has kept."""

    def __init__(self, x: Tensor, keys: Tensor, table: Tensor, random_start: bool) -> None:
        super().__init__(x, keys, table)
        self._balls = table.shape[1]
        self.candidates = self._balls if random_start else 1

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        self.parameter = torch.cat([self.parameter[: len(grad)]] * self._balls)
        self.candidates = self._balls
        return super().move(step, torch.cat([grad] * self._balls), None)[: len(grad)]


@dataclass(frozen=True)
class _Steepest(Rule):
    """`threat` is only the first ball. `choices` hold each one's radius and steps."""

    choices: tuple[Job, ...] = ()

    @property
    def lanes(self) -> int:
        return len(self.choices)

    @property
    def iterates(self) -> int:
        return self.steps + 1  # The last step needs its choice too.

    def table(self, width: int) -> Tensor:
        shared: dict[str, Any] = {"goal": self.goal, "random_start": self.random_start}
        return lp_table([replace(choice, **shared) for choice in self.choices], width)

    def begin(self, x: Tensor, keys: Tensor, table: Tensor) -> Lanes:
        return _Candidates(x, keys, table, self.random_start)


def _choice(ball: Threat | PGD, steps: int) -> Job:
    """Default steps span each ball. If one norm's went further, it would win every choice."""
    job = (ball if isinstance(ball, PGD) else PGD(ball)).job_in_msd()
    if job.step_size is None:
        job = replace(job, step_size=2 * job.threat.eps, schedule="cosine")
    return replace(job, steps=steps, widen=1.0)


@dataclass(frozen=True, repr=False)
class MSDAttack(Configured):
    """MSD with fixed settings. Each result lies in one of the balls.

    Attributes:
        balls: lp threats, or `PGD` attacks in them that give each one's step size, schedule and
            pixels. Default steps fall from twice each radius to zero, along a cosine.
        steps: By default the most among the given attacks, or else 50.
        restarts: Those after the first start at random. The other settings are PGD's.
    """

    balls: Sequence[Threat | PGD]
    _: KW_ONLY
    steps: int | None = None
    random_start: bool = False
    restarts: int = 1
    loss: str = "ce"
    keep: str = "best"

    def __post_init__(self) -> None:
        for choice in configure_each(PGD, self.balls, {}):
            check_ball("MSD", choice.threat if isinstance(choice, PGD) else choice)
        object.__setattr__(self, "balls", tuple(self.balls))
        if self.steps is None:
            given = (ball.steps for ball in self.balls if isinstance(ball, PGD))
            object.__setattr__(self, "steps", max(given, default=STEPS))
        self._settings()

    def _settings(self) -> Job:
        names = "steps", "random_start", "restarts", "loss", "keep"
        return PGD(self.threats[0], **{name: getattr(self, name) for name in names}).job()

    @property
    def threats(self) -> tuple[Threat, ...]:
        return tuple(ball.threat if isinstance(ball, PGD) else ball for ball in self.balls)

    @property
    def label(self) -> str:
        return "msd"

    def job(self, goal: Goal | None = None) -> Job:
        if isinstance(goal, Separate):
            self._refuse(goal)
        base = self._settings()
        choices = tuple(_choice(ball, base.steps) for ball in self.balls)
        jumps = base.random_start or not isinstance(goal, Misclassify | None)
        settings: dict[str, Any] = vars(base) | {"goal": goal or base.goal, "random_start": jumps}
        settings["widen"] = 1.0
        return _Steepest(**settings, choices=choices)


def configure_msd(
    threats: Any, defaults: dict[str, Any], step_size: Each[float], **settings: Any
) -> Configured:
    """As `configure`. Steps that a configured ball gives come before those in `defaults`."""
    if isinstance(threats, Configured):
        return configure(
            MSDAttack, of_kind(MSDAttack, threats), {}, step_size=step_size, **settings
        )
    if isinstance(step_size, Real) and isinstance(threats, Sized) and len(threats) > 1:
        raise TypeError(
            f"step_size is {step_size!r}, but it has a different unit in each norm. Give a list "
            "with one for each threat."
        )
    attacks = configure_each(PGD, threats, {}, step_size=step_size)
    counted = [ball.steps for ball in threats if isinstance(ball, PGD)]
    defaults = defaults | ({"steps": max(counted)} if counted else {})
    return configure(MSDAttack, threats if step_size is None else attacks, defaults, **settings)


def msd(
    model: nn.Module,
    x: Any,
    y: Any,
    threats: Sequence[Adversary] | MSDAttack,
    *,
    steps: int | None = None,
    step_size: Each[float] = None,
    random_start: bool | None = None,
    restarts: int | None = None,
    loss: str | None = None,
    target: Any = None,
    keep: str | None = None,
    seed: int | None = None,
) -> Tensor:
    """Attack a batch within the union of lp threats, and return images shaped like `x`.

    `MSDAttack` describes the settings. `step_size` is a list with a length, or None, for each
    threat. `target` and `seed` are as for `pgd`.
    """
    settings = {"random_start": random_start, "restarts": restarts, "loss": loss, "keep": keep}
    attack = configure_msd(threats, {}, step_size, steps=steps, **settings)
    return attack(model, x, y, target=target, seed=seed)
