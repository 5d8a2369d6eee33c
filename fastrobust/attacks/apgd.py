"""Auto-PGD, which needs no step size, as a function and as a configured attack."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fastrobust.attacks.adaptive import Adaptive
from fastrobust.attacks.configured import Adversary, configure, of_kind
from fastrobust.attacks.goals import Goal
from fastrobust.attacks.job import Job
from fastrobust.attacks.pgd import Ascent
from fastrobust.checks import check_count
from fastrobust.threats.lp import check_ball


@dataclass(frozen=True, repr=False, kw_only=True)
class APGD(Ascent):
    """APGD in an l-infinity, l2 or l1 ball. The settings not listed here are those of `PGD`.

    Attributes:
        step_size: The first step's length: by default twice the radius, or the radius for l1.
        rivals: Run once against each of this many wrong classes, the likeliest first. Any wrong
            class is a success. With ``loss="dlr"`` and 9 this is AutoAttack's APGD-T.
    """

    steps: int = 100
    rivals: int = 0

    _job = Adaptive

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ball("APGD", self.threat)
        check_count("rivals", self.rivals, least=0)

    def job(self, goal: Goal | None = None) -> Job:
        if goal and self.rivals:
            raise ValueError(f"{self!r} chooses its own targets. Leave out rivals here.")
        return super().job(goal)


def apgd(
    model: nn.Module,
    x: Any,
    y: Any,
    threat: Adversary,
    *,
    steps: int | None = None,
    step_size: float | None = None,
    random_start: bool | None = None,
    restarts: int | None = None,
    loss: str | None = None,
    rivals: int | None = None,
    target: Any = None,
    keep: str | None = None,
    seed: int | None = None,
) -> Tensor:
    """Attack a batch as `pgd` does, with `APGD`: by default 100 steps of cross-entropy."""
    attack = configure(
        APGD,
        of_kind(APGD, threat),
        {},
        steps=steps,
        step_size=step_size,
        random_start=random_start,
        restarts=restarts,
        loss=loss,
        rivals=rivals,
        keep=keep,
    )
    return attack(model, x, y, target=target, seed=seed)
