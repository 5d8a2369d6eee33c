"""Projected gradient descent (Madry et al., 2018), as a function and as a configured attack."""

import warnings
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from torch import Tensor, nn

from fastrobust.attacks.driver import search
from fastrobust.attacks.goals import Goal, Misclassify
from fastrobust.attacks.job import Job
from fastrobust.checks import check_amount, check_choice, check_count
from fastrobust.engine.inputs import Batch, as_tensor, hard
from fastrobust.engine.state import resolve_seed
from fastrobust.threats.base import Threat, check_threat_type

STEPS = 50


@dataclass(frozen=True, repr=False)
class PGD:
    """PGD with fixed settings. It may stand wherever a threat does, and calling it attacks.

    Attributes:
        step_size: A step's length in the threat's norm. By default it is 1/4 of the radius for
            l-infinity, 0.15 for l2 and all of it for l1, and at least ``1.25 * eps / steps``. A
            default l1 step is cut down to about 0.2 for each pixel that it moves.
        schedule: ``"constant"``, or ``"cosine"`` to shrink the step to zero.
        loss: ``"ce"`` for cross-entropy, or ``"margin"`` for the best other logit less the label's.
        keep: ``"best"`` returns, for each sample, a point that succeeded if there was one, and
            otherwise the point of highest loss; the clean image counts. ``"last"`` returns the
            final point. Among restarts the best is always taken.
    """

    threat: Threat
    _: KW_ONLY
    steps: int = STEPS
    step_size: float | None = None
    schedule: str = "constant"
    random_start: bool = True
    restarts: int = 1
    loss: str = "ce"
    keep: str = "best"

    def __post_init__(self) -> None:
        check_threat_type(self.threat)
        check_count("steps", self.steps)
        check_count("restarts", self.restarts)
        check_choice("schedule", self.schedule, ("constant", "cosine"))
        check_choice("loss", self.loss, ("ce", "margin"))
        check_choice("keep", self.keep, ("best", "last"))
        object.__setattr__(self, "random_start", bool(self.random_start))
        if self.step_size is not None:
            object.__setattr__(self, "step_size", check_amount("step_size", self.step_size))
            if self.step_size == 0 and self.threat.eps > 0:
                raise ValueError("step_size is 0, so the attack would not move. Leave it out.")

    def __repr__(self) -> str:
        values = ((f.name, getattr(self, f.name), f.default) for f in fields(self)[1:])
        shown = [f"{name}={v!r}" for name, v, default in values if v != default or name == "steps"]
        return f"PGD({self.threat!r}, {', '.join(shown)})"

    def job(self, goal: Goal | None = None) -> Job:
        settings = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "loss"}
        return Job(goal or Misclassify(self.loss), **settings)

    def __call__(
        self, model: nn.Module, x: Any, y: Any, *, target: Any = None, seed: int | None = None
    ) -> Tensor:
        batch = Batch.of(model, x)
        labels = None if y is None and target is not None else hard(batch.labels(y))
        if target is not None:
            target = as_tensor(target)
            target = target.expand(len(batch.pixels)) if target.ndim == 0 else target
            target = hard(batch.labels(target, "targets"))
        job = self.job(Misclassify(self.loss, targeted=target is not None))
        (found,) = search(batch.classifier, batch.pixels, [job], resolve_seed(seed), labels, target)
        if stuck := int((~found.moved & ~found.success).sum()):
            warnings.warn(
                f"{stuck} of {len(batch.pixels)} images had a zero or NaN gradient throughout, so "
                "PGD could not attack them. That is not robustness: look for rounding, detach() or "
                "saturation in the model. evaluate() attacks such images without gradients.",
                stacklevel=2,
            )
        return batch.restore(found.image[:, 0])


def configure(threat: Threat | PGD, defaults: dict[str, Any], **settings: Any) -> PGD:
    """A PGD from a threat with `settings` over `defaults`, or a configured attack as it is.

    A setting of None is one that the caller did not give.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    if not isinstance(threat, PGD):
        return PGD(threat, **(defaults | given))
    if given:
        raise ValueError(f"{threat!r} is already configured. Set {' and '.join(given)} there.")
    return threat


def pgd(
    model: nn.Module,
    x: Any,
    y: Any,
    threat: Threat | PGD,
    *,
    steps: int | None = None,
    step_size: float | None = None,
    schedule: str | None = None,
    random_start: bool | None = None,
    restarts: int | None = None,
    loss: str | None = None,
    target: Any = None,
    keep: str | None = None,
    seed: int | None = None,
) -> Tensor:
    """Attack a batch, and return detached images shaped like `x`.

    The model runs in eval mode, under the caller's autocast. `PGD` describes the settings and
    holds their defaults: 50 steps of cross-entropy from one random start, keeping the best point.

    Args:
        target: A class, or one per image, to reach. The attack then succeeds only on that class.
        seed: Fixes the starting noise. Without it, one number is drawn from the global generator.
    """
    attack = configure(
        threat,
        {},
        steps=steps,
        step_size=step_size,
        schedule=schedule,
        random_start=random_start,
        restarts=restarts,
        loss=loss,
        keep=keep,
    )
    return attack(model, x, y, target=target, seed=seed)
