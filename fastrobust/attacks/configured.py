"""What all configured attacks share. One is an immutable value that may stand for a threat."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastrobust.attacks.driver import search
from fastrobust.attacks.goals import Goal, Misclassify
from fastrobust.attacks.job import Found, Procedure, Search
from fastrobust.engine.inputs import Batch, as_tensor, hard
from fastrobust.engine.state import exact, resolve_seed
from fastrobust.threats.base import Threat
from fastrobust.threats.lpips import for_model


@dataclass(frozen=True, repr=False)
class Configured(ABC):
    """An attack with fixed settings. Calling it attacks."""

    soft: ClassVar[bool] = False  # Whether its results may lie outside its threat.

    @property
    @abstractmethod
    def threats(self) -> tuple[Threat, ...]:
        """Each result lies in one of these. There are none if the attack is unbounded."""

    @abstractmethod
    def job(self, goal: Goal | None = None) -> Search:
        """The search that misclassifies, or that pursues another goal if the attack can."""

    @property
    def label(self) -> str:
        """A short name for logs."""
        return type(self).__name__.lower()

    def _aimed(self) -> Search:
        """The search that succeeds only on a target class."""
        return self.job(Misclassify(getattr(self, "loss", "ce"), targeted=True))

    def _refuse(self, goal: Goal | None) -> None:
        if goal is not None:
            raise TypeError(
                f"{self!r} only looks for any wrong class. For a target, the variation or TRADES, "
                "use a threat, PGD or APGD."
            )

    def _default(self, field: Field) -> Any:
        return field.default

    def __repr__(self) -> str:
        values = ((f, getattr(self, f.name)) for f in fields(self))
        shown = [
            f"{f.name}={value!r}" if f.kw_only else getattr(value, "__name__", repr(value))
            for f, value in values
            if f.default is MISSING or value != self._default(f) or f.name == "steps"
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __call__(
        self, model: nn.Module, x: Any, y: Any, *, target: Any = None, seed: int | None = None
    ) -> Tensor:
        return run_attacks([self], model, x, y, target, seed)[0]


class Standalone(Configured, Procedure):
    """A configured attack that is its own search, and can only misclassify."""

    def job(self, goal: Goal | None = None) -> Procedure:
        self._refuse(goal)
        return self


Adversary = Threat | Configured


def threats_of(attack: Adversary) -> tuple[Threat, ...]:
    return attack.threats if isinstance(attack, Configured) else (attack,)


def allows(attack: Adversary, model: nn.Module, parameter: Tensor, x: Tensor) -> Tensor:
    """Whether each sample's result is one that the attack may give on this model."""
    if not (threats := threats_of(attack)):
        return ((parameter >= 0) & (parameter <= 1)).flatten(1).all(1)
    with exact(x.device):
        return torch.stack([for_model(t, model).check(parameter, x) for t in threats]).any(0)


def _warn_if_stuck(attack: Configured, found: Found) -> None:
    if stuck := int((~found.moved & ~found.success).sum()):
        warnings.warn(
            f"{stuck} of {len(found.moved)} images had a zero or NaN gradient throughout, so "
            f"{type(attack).__name__} could not attack them. That is not robustness: look for "
            "rounding, detach() or saturation in the model. evaluate() attacks such images "
            "without gradients.",
            stacklevel=3,
        )


def run_attacks(
    attacks: Sequence[Configured],
    model: nn.Module,
    x: Any,
    y: Any,
    target: Any,
    seed: int | None,
    scale: Tensor | None = None,
) -> list[Tensor]:
    """Check a user's batch and attack it. Each attack gives what it would alone with this seed."""
    jobs = [attack.job() if target is None else attack._aimed() for attack in attacks]
    batch = Batch.of(model, x)
    labels = None if y is None and target is not None else hard(batch.labels(y))
    if target is not None:
        target = as_tensor(target)
        target = target.expand(len(batch.pixels)) if target.ndim == 0 else target
        target = hard(batch.labels(target, "targets"))
    seeds = [resolve_seed(seed)] * len(jobs)
    scale = None if scale is None else scale.to(batch.pixels)
    results = search(batch.classifier, batch.pixels, jobs, seeds, labels, target, scale=scale)
    for attack, found in zip(attacks, results, strict=True):
        _warn_if_stuck(attack, found)
    return [batch.restore(found.image[:, 0]) for found in results]


def of_kind(kind: type[Configured], threat: Any) -> Any:
    """Refuse a configured attack of another kind, which would run under this one's name."""
    if isinstance(threat, Configured) and not isinstance(threat, kind):
        raise TypeError(f"Expected {kind.__name__} or its threats, but got {threat!r}.")
    return threat


def configure(
    kind: Callable[..., Configured], threat: Any, defaults: dict[str, Any], **settings: Any
) -> Configured:
    """An attack from a threat with `settings` over `defaults`, or a configured attack as it is.

    A setting of None is one that the caller did not give.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    if not isinstance(threat, Configured):
        return kind(threat, **(defaults | given))
    if given:
        raise ValueError(f"{threat!r} is already configured. Set {' and '.join(given)} there.")
    return threat


def configure_each(
    kind: Callable[..., Configured], threats: Any, defaults: dict[str, Any], **settings: Any
) -> list[Configured]:
    """`configure` for a list. A setting is one value for all, or a list with one for each."""
    if not isinstance(threats, list | tuple) or not threats:
        raise TypeError(
            f"Expected a list of threats, such as [L1(12), L2(0.5), Linf(8 / 255)], but got "
            f"{threats!r}."
        )
    for name, values in settings.items():
        if isinstance(values, list | tuple) and len(values) != len(threats):
            raise ValueError(
                f"{name} has {len(values)} values for {len(threats)} threats. Give one for each, "
                "or a single value."
            )
    bare = [not isinstance(threat, Configured) for threat in threats]

    def own(n: int, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return value[n]
        return value if bare[n] or not any(bare) else None  # A shared value is for bare threats.

    return [
        configure(kind, threat, defaults, **{k: own(n, v) for k, v in settings.items()})
        for n, threat in enumerate(threats)
    ]
