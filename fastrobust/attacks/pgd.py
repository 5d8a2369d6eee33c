"""Projected gradient descent (Madry et al., 2018), in one threat or in several at once."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, Field, dataclass, fields, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastrobust.attacks.configured import (
    Adversary,
    Configured,
    configure,
    configure_each,
    run_attacks,
)
from fastrobust.attacks.goals import Goal, Misclassify, Separate
from fastrobust.attacks.job import Job
from fastrobust.checks import check_amount, check_choice, check_count
from fastrobust.engine.inputs import as_tensor
from fastrobust.threats import L1, LPIPS
from fastrobust.threats.base import Threat, check_threat_type
from fastrobust.threats.lp import is_fused

type Each[T] = Sequence[T | None] | T | None  # One for each threat, or one for all.

STEPS = 50
_L1_WIDEN = 3.0
_USUAL = {"random_start": True, "rule": "step"}  # Unless the threat has its own.


@dataclass(frozen=True, repr=False)
class Ascent(Configured):
    """The settings that `PGD` and `APGD` share."""

    threat: Threat
    _: KW_ONLY
    steps: int = STEPS
    step_size: float | None = None
    random_start: bool | None = None
    restarts: int = 1
    loss: str = "ce"
    keep: str = "best"

    _job: ClassVar[type[Job]] = Job

    def __post_init__(self) -> None:
        check_threat_type(self.threat)
        check_count("steps", self.steps)
        check_count("restarts", self.restarts)
        check_choice("loss", self.loss, ("ce", "margin", "dlr"))
        check_choice("keep", self.keep, ("best", "last"))
        start = self._usual("random_start") if self.random_start is None else self.random_start
        object.__setattr__(self, "random_start", bool(start))
        if self.step_size is not None:
            object.__setattr__(self, "step_size", check_amount("step_size", self.step_size))
            if self.step_size == 0 and self.threat.eps > 0:
                raise ValueError("step_size is 0, so the attack would not move. Leave it out.")

    def _usual(self, name: str) -> Any:
        return getattr(self.threat, f"pgd_{name}", _USUAL[name])

    def _default(self, field: Field) -> Any:
        return self._usual(field.name) if field.name == "random_start" else field.default

    @property
    def threats(self) -> tuple[Threat, ...]:
        return (self.threat,)

    @property
    def label(self) -> str:
        return type(self.threat).__name__.lower()

    def job(self, goal: Goal | None = None) -> Job:
        shared = {f.name for f in fields(self)} & {f.name for f in fields(Job)}
        settings = {name: getattr(self, name) for name in shared}
        pair = isinstance(goal, Separate)
        settings["rule"] = settings.get("rule") or ("step" if pair else self._usual("rule"))
        # A threat's habit of starting at the clean image would make the two points one.
        settings["random_start"] |= pair and not self._usual("random_start")
        return self._job(goal or Misclassify(self.loss), **settings)


@dataclass(frozen=True, repr=False, kw_only=True)
class PGD(Ascent):
    """PGD with fixed settings. It may stand wherever a threat does, and calling it attacks.

    Attributes:
        step_size: A step's length in the threat's norm. By default it is 1/4 of the radius for
            l-infinity and 0.15 for l2, and at least ``1.25 * eps / steps``. Default l1 steps run
            in cycles from long to short, in a ball that shrinks from three times the radius.
        loss: ``"ce"`` for cross-entropy, ``"margin"`` for the best other logit less the label's,
            or ``"dlr"`` for that margin over the gap between the first and third logits.
        keep: ``"best"`` returns, for each sample, a point that succeeded if there was one, and
            otherwise the point of highest loss; the clean image counts. ``"last"`` returns the
            final point. Among restarts the best is always taken.
        schedule: ``"constant"``, or ``"cosine"`` to shrink the step to zero.
        pixels: The fewest and the most pixels that an l1 step moves; steps cover that range
            evenly. By default the number falls from 1% of the image to one.
        rule: Outside lp and LPIPS: ``"step"`` along the threat's direction, ``"adam"`` with
            `step_size` as its rate, ``"frank_wolfe"``, or ``"two_sided"`` to see past a warp's kink
            at zero. By default it is the papers': Adam for StAdv and ReColor, and Frank-Wolfe for
            JPEG in l1. A variation pair takes steps.
        random_start: By default true, but false for StAdv, ReColor and Wasserstein.
    """

    schedule: str = "constant"
    pixels: tuple[int, int] | None = None
    rule: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("schedule", self.schedule, ("constant", "cosine"))
        rule = self.rule or self._usual("rule")
        rules = ["step"] + ["adam", "two_sided"] * (
            not (is_fused(self.threat) or type(self.threat) is LPIPS)
        )
        rules += ["frank_wolfe"] * hasattr(self.threat, "vertex")
        check_choice(f"The rule in {self.threat!r}", rule, rules)
        if rule == "frank_wolfe" and (self.step_size or self.schedule != "constant"):
            raise ValueError("Frank-Wolfe has its own step sizes. To set them, add rule='step'.")
        if self.pixels is not None:
            pair = isinstance(self.pixels, tuple | list) and len(self.pixels) == 2
            if not pair or type(self.threat) is not L1:
                raise ValueError(
                    f"pixels is a pair (fewest, most) for an L1 threat, but got {self.pixels!r} "
                    f"for {self.threat!r}."
                )
            low = check_count("The fewest pixels", self.pixels[0])
            high = check_count("The most pixels", self.pixels[1], least=low)
            object.__setattr__(self, "pixels", (low, high))

    def job(self, goal: Goal | None = None) -> Job:
        job = super().job(goal)
        default_l1 = type(self.threat) is L1 and self.step_size is None and self.pixels is None
        return replace(job, widen=_L1_WIDEN) if default_l1 else job

    def job_in_msd(self) -> Job:
        """The job whose steps MSD tries in this ball."""
        return self.job()


def _scale(attack: Configured, radii: Tensor, x: Tensor) -> Tensor:
    if type(attack) is not PGD or not is_fused(attack.threat):
        raise TypeError(f"radii is for PGD in Linf, L2 or L1, but got {attack!r}.")
    eps = attack.threat.eps
    if radii.shape != x.shape[:1] or not ((radii >= 0) & (radii <= eps * (1 + 1e-6))).all():
        raise ValueError(
            f"radii must be one number for each image, shape {tuple(x.shape[:1])}, from 0 to the "
            f"threat's {eps:g}, but got {radii}."
        )
    return (radii.double() / eps).nan_to_num(0).clamp(max=1)


def pgd(
    model: nn.Module,
    x: Any,
    y: Any,
    threat: Adversary,
    *,
    steps: int | None = None,
    step_size: float | None = None,
    schedule: str | None = None,
    random_start: bool | None = None,
    restarts: int | None = None,
    loss: str | None = None,
    target: Any = None,
    keep: str | None = None,
    rule: str | None = None,
    radii: Any = None,
    seed: int | None = None,
) -> Tensor:
    """Attack a batch, and return detached images shaped like `x`.

    The model runs in eval mode, under the caller's autocast. `PGD` describes the settings and
    holds their defaults: 50 steps of cross-entropy from one random start, keeping the best point.

    Args:
        target: A class, or one per image, to reach. The attack then succeeds only on that class.
        radii: One for each image, none above the lp threat's own. Steps shrink in proportion.
        seed: Fixes the starting noise. Without it, one number is drawn from the global generator.
    """
    attack = configure(
        PGD,
        threat,
        {},
        steps=steps,
        step_size=step_size,
        schedule=schedule,
        random_start=random_start,
        restarts=restarts,
        loss=loss,
        keep=keep,
        rule=rule,
    )
    scale = None if radii is None else _scale(attack, as_tensor(radii), as_tensor(x))
    return run_attacks([attack], model, x, y, target, seed, scale)[0]


def multi_pgd(
    model: nn.Module,
    x: Any,
    y: Any,
    threats: Sequence[Adversary],
    *,
    steps: Each[int] = None,
    step_size: Each[float] = None,
    schedule: Each[str] = None,
    random_start: Each[bool] = None,
    restarts: Each[int] = None,
    loss: Each[str] = None,
    target: Any = None,
    keep: Each[str] = None,
    rule: Each[str] = None,
    seed: int | None = None,
) -> Tensor:
    """Run `pgd` in each threat, as lanes of one batch. Return a batch for each, (K, N, ...).

    A setting is one value for all the bare threats, or a list with one for each threat. Each lane
    starts from the noise that `pgd` would with the same seed.
    """
    attacks = configure_each(
        PGD,
        threats,
        {},
        steps=steps,
        step_size=step_size,
        schedule=schedule,
        random_start=random_start,
        restarts=restarts,
        loss=loss,
        keep=keep,
        rule=rule,
    )
    return torch.stack(run_attacks(attacks, model, x, y, target, seed))
