"""The perceptual attacks of Laidlaw et al. (2021), as configured attacks."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from fastrobust.attacks.configured import Configured
from fastrobust.attacks.goals import Goal, Misclassify, Separate
from fastrobust.attacks.job import Job
from fastrobust.attacks.lagrangian import FastLagrangian, Lagrangian, Natural
from fastrobust.checks import check_choice, check_count
from fastrobust.threats import LPIPS, Threat


@dataclass(frozen=True, repr=False)
class _InLPIPS(Configured):
    threat: LPIPS
    _: KW_ONLY
    steps: int = 40
    keep: str = "best"

    loss: ClassVar[str] = "margin"

    def __post_init__(self) -> None:
        if type(self.threat) is not LPIPS:
            raise TypeError(
                f"{type(self).__name__} takes a threat such as LPIPS(0.5, features='self'), but "
                f"got {self.threat!r}."
            )
        check_count("steps", self.steps)
        check_choice("keep", self.keep, ("best", "last"))

    @property
    def threats(self) -> tuple[Threat, ...]:
        return (self.threat,)

    def _margin(self, goal: Goal | None) -> Goal:
        if not isinstance(goal, Misclassify | None):
            instead = "FastLPA" if isinstance(goal, Separate) else "the bare threat"
            raise TypeError(f"{self!r} only misclassifies. For this goal, use {instead}.")
        return goal or Misclassify(self.loss)


@dataclass(frozen=True, repr=False, kw_only=True)
class FastLPA(_InLPIPS):
    """The quick attack of perceptual training. In a variation search it is Fast-LPV.

    The bound is only a penalty, and results may lie outside it, so `evaluate` refuses this attack.
    """

    steps: int = 10
    keep: str = "last"

    soft = True

    @property
    def label(self) -> str:
        return "lpips"

    def job(self, goal: Goal | None = None) -> Job:
        return FastLagrangian(
            goal or Misclassify(self.loss), self.threat, self.steps, keep=self.keep
        )


@dataclass(frozen=True, repr=False, kw_only=True)
class LPA(_InLPIPS):
    """The Lagrangian perceptual attack: `rounds` of `steps`, each with a higher price on distance.

    Attributes:
        keep: ``"best"`` takes any misclassified point that was within the bound. ``"last"`` takes
            the final one, projected, as the authors do.
    """

    rounds: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("rounds", self.rounds)

    def job(self, goal: Goal | None = None) -> Job:
        steps = self.steps * self.rounds
        return Lagrangian(
            self._margin(goal), self.threat, steps, keep=self.keep, rounds=self.rounds
        )


@dataclass(frozen=True, repr=False, kw_only=True)
class PPGD(_InLPIPS):
    """Perceptual projected gradient descent. `keep` is as for `LPA`."""

    def job(self, goal: Goal | None = None) -> Job:
        return Natural(self._margin(goal), self.threat, self.steps, keep=self.keep)
