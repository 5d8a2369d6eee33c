"""Losses at the point that one attack finds."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.attacks.configured import Adversary, Configured, configure
from fastrobust.attacks.goals import Diverge, Goal, divergence, misclassified
from fastrobust.attacks.job import Job
from fastrobust.attacks.msd import MSDAttack, configure_msd
from fastrobust.attacks.perceptual import FastLPA
from fastrobust.attacks.pgd import PGD, Each
from fastrobust.checks import check_amount
from fastrobust.engine.inputs import hard
from fastrobust.objectives.base import Figures, Term, Views
from fastrobust.threats import LPIPS, Linf, Threat

# How a bare threat is searched in training, as in both papers.
TRAINING: dict[str, Any] = {"steps": 10, "keep": "last"}


def training_attack(threat: Threat, **settings: Any) -> Configured:
    """Fast-LPA, whose bound is soft, for LPIPS with no step size of the user's. Otherwise PGD."""
    perceptual = type(threat) is LPIPS and "step_size" not in settings
    return FastLPA(threat, **settings) if perceptual else PGD(threat, **settings)  # type: ignore[arg-type]


def accuracy(logits: Tensor, y: Tensor) -> Tensor:
    return (~misclassified(logits, hard(y))).to(logits.dtype).mean()


def risk(logits: Tensor, y: Tensor) -> Tensor:
    """The mean cross-entropy and the accuracy."""
    return torch.stack([F.cross_entropy(logits, y), accuracy(logits, y)])


def named_risk(name: str, means: Tensor) -> Figures:
    return {f"{name}_loss": means[0], f"{name}_accuracy": means[1]}


def warn_of_one_step(attack: Configured) -> None:
    if isinstance(attack, PGD) and attack.steps == 1 and isinstance(attack.threat, Linf):
        warnings.warn(
            "One-step training works for l2 only (Dai et al., 2022, Table 12). Under "
            "l-infinity a model can learn to defeat that step and nothing else. Use more.",
            stacklevel=3,
        )


class Single(Term):
    """A term with one attack."""

    def __init__(self, attack: Configured, goal: Goal | None, search_mode: str) -> None:
        super().__init__([attack], [attack.job(goal)], search_mode)

    def _summary(self, **extra: Any) -> str:
        (attack,), (job,) = self.attacks, self.searches
        if type(attack) is not PGD or not isinstance(job, Job):
            return self._describe(attack, **extra)
        size = float(f"{job.size(0):.4g}")
        return self._describe(job.threat, steps=job.steps, step_size=size, **extra)

    def __repr__(self) -> str:
        return self._summary()


class Clean(Term):
    """Cross-entropy on the clean images."""

    def __init__(self) -> None:
        super().__init__([], [], "eval")

    def __repr__(self) -> str:
        return "Clean()"

    def means(self, views: Views) -> Tensor:
        return risk(views.read(views.x, None), views.y)

    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        return means[0], named_risk("clean", means)


class AT(Single):
    """Adversarial training (Madry et al., 2018): cross-entropy at the point that an attack finds.

    Args:
        threat: A threat, searched for 10 steps of PGD by default, or a configured attack.
        search_mode: ``"eval"``, or ``"train"`` to search in the model's own mode as the AT-VR
            code does. That takes the plain path, and leaves BatchNorm's statistics as they were.
        only_correct: Attack only the samples that the model gets right. The rest enter clean.
    """

    def __init__(
        self,
        threat: Adversary,
        *,
        steps: int | None = None,
        step_size: float | None = None,
        search_mode: str = "eval",
        only_correct: bool = False,
    ) -> None:
        attack = configure(training_attack, threat, TRAINING, steps=steps, step_size=step_size)
        warn_of_one_step(attack)
        super().__init__(attack, None, search_mode)
        self.only_correct = bool(only_correct)

    def means(self, views: Views) -> Tensor:
        return risk(views.read(views.points[0], None), views.y)

    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        return means[0], named_risk("adversarial", means)


class MSD(AT):
    """Cross-entropy at the point that `msd` finds (Maini et al., 2020), by default in 10 steps."""

    def __init__(
        self,
        threats: Sequence[Adversary] | MSDAttack,
        *,
        steps: int | None = None,
        step_size: Each[float] = None,
        search_mode: str = "eval",
    ) -> None:
        attack = configure_msd(threats, {"steps": TRAINING["steps"]}, step_size, steps=steps)
        super().__init__(attack, search_mode=search_mode)


class TRADES(Single):
    """``CE(x) + beta * mean KL(p(x) || p(z))``, where z maximises that KL (Zhang et al., 2019).

    The search starts about 0.001 from each pixel. The other arguments are those of `AT`.
    """

    def __init__(
        self,
        threat: Adversary,
        *,
        beta: float = 6.0,
        steps: int | None = None,
        step_size: float | None = None,
        search_mode: str = "eval",
    ) -> None:
        self.beta = check_amount("beta", beta)
        attack = configure(PGD, threat, TRAINING, steps=steps, step_size=step_size)
        warn_of_one_step(attack)
        super().__init__(attack, Diverge(), search_mode)

    def __repr__(self) -> str:
        return self._summary(beta=self.beta)

    def means(self, views: Views) -> Tensor:
        clean, attacked = views.read(views.x, None), views.read(views.points[0], None)
        gap = divergence(clean.log_softmax(1), attacked.log_softmax(1)).mean()
        return torch.cat([risk(clean, views.y), torch.stack([gap, accuracy(attacked, views.y)])])

    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        figures = {"divergence": means[2], "adversarial_accuracy": means[3]}
        return means[0] + self.beta * means[2], named_risk("clean", means) | figures
