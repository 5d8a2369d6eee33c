"""Losses over several domains. A domain is the clean data, or the data under one attack."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.attacks.configured import Adversary, Configured, configure_each
from fastrobust.attacks.pgd import Each
from fastrobust.checks import check_amount
from fastrobust.objectives.base import Figures, Term, Views
from fastrobust.objectives.single import (
    TRAINING,
    named_risk,
    risk,
    training_attack,
    warn_of_one_step,
)

Threats = Sequence[Adversary] | Mapping[str, Adversary]


def distinct(labels: Iterable[str]) -> list[str]:
    """The labels, with a number after each repeat."""
    names: list[str] = []
    for label in labels:
        numbered = (f"{label}_{n}" if n > 1 else label for n in itertools.count(1))
        names.append(next(name for name in numbered if name not in names))
    return names


def listed(threats: Threats) -> Any:
    return list(threats.values()) if isinstance(threats, Mapping) else threats


class Domains(Term):
    """A term whose means begin with each domain's loss and accuracy.

    Attributes:
        names: Of the domains, the clean one first.
    """

    def __init__(
        self,
        threats: Threats,
        clean: bool,
        steps: Each[int],
        step_size: Each[float],
        search_mode: str,
        kind: Callable[..., Configured] = training_attack,
        defaults: dict[str, Any] = TRAINING,
    ) -> None:
        attacks = configure_each(kind, listed(threats), defaults, steps=steps, step_size=step_size)
        super().__init__(attacks, [attack.job() for attack in attacks], search_mode)
        own = threats if isinstance(threats, Mapping) else distinct(a.label for a in attacks)
        self.clean, self.names = bool(clean), ["clean"] * bool(clean) + list(own)
        if not all(isinstance(name, str) for name in own) or "clean" in own:
            raise ValueError(
                f"A domain's name must be text other than 'clean', but got {list(own)}. The "
                "clean data is a domain if clean=True."
            )
        for attack in attacks:
            warn_of_one_step(attack)

    def __repr__(self) -> str:
        return self._describe(self.attacks, clean=self.clean)

    def _logits(self, views: Views) -> list[Tensor]:
        return [views.read(z, None) for z in [views.x] * self.clean + views.points]

    def _risks(self, logits: Sequence[Tensor], y: Tensor, *more: Tensor) -> Tensor:
        return torch.cat([*(risk(each, y) for each in logits), *(value[None] for value in more)])

    def _figures(self, means: Tensor) -> Figures:
        risks = (named_risk(name, means[2 * n :]) for n, name in enumerate(self.names))
        return {name: value for figures in risks for name, value in figures.items()}


def worst_loss(logits: Sequence[Tensor], y: Tensor) -> Tensor:
    losses = torch.stack([F.cross_entropy(each, y, reduction="none") for each in logits])
    return losses.amax(0).mean()


class Avg(Domains):
    """The mean over the domains of their cross-entropy (Tramer and Boneh, 2019).

    Args:
        threats: A list of threats and configured attacks, or a dict that names them for the logs.
            A bare threat is searched for 10 steps of PGD.
        clean: Whether the clean data is a domain too.
        steps: One value for all the bare threats, or a list with one for each; so is `step_size`.
        search_mode: As for `AT`.
    """

    def __init__(
        self,
        threats: Threats,
        *,
        clean: bool = True,
        steps: Each[int] = None,
        step_size: Each[float] = None,
        search_mode: str = "eval",
    ) -> None:
        super().__init__(threats, clean, steps, step_size, search_mode)

    def means(self, views: Views) -> Tensor:
        return self._risks(self._logits(views), views.y)

    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        return means[::2].mean(), self._figures(means)


class REx(Avg):
    """`Avg`, plus `beta` times the unbiased variance of the domains' losses (Ibrahim et al., 2022).

    Each loss is a mean over the whole batch. `train_rex` has the paper's schedule.
    """

    linear = False

    def __init__(
        self,
        threats: Threats,
        *,
        beta: float = 10.0,
        clean: bool = True,
        steps: Each[int] = None,
        step_size: Each[float] = None,
        search_mode: str = "eval",
    ) -> None:
        self.beta = check_amount("beta", beta)
        super().__init__(
            threats, clean=clean, steps=steps, step_size=step_size, search_mode=search_mode
        )
        if len(self.names) < 2:
            raise ValueError("A variance needs two domains. Add a threat, or leave clean=True.")

    def __repr__(self) -> str:
        return self._describe(self.attacks, beta=self.beta, clean=self.clean)

    def average(self) -> Avg:
        """The same domains without the penalty."""
        named = dict(zip(self.names[self.clean :], self.attacks, strict=True))
        return Avg(named, clean=self.clean, search_mode=self.search_mode)

    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        (mean, figures), variance = super().value(means), means[::2].var()
        return mean + self.beta * variance, figures | {"variance": variance}


class Max(Domains):
    """The mean of each sample's highest cross-entropy among the domains (Tramer and Boneh, 2019).

    The arguments are those of `Avg`.
    """

    def __init__(
        self,
        threats: Threats,
        *,
        clean: bool = False,
        steps: Each[int] = None,
        step_size: Each[float] = None,
        search_mode: str = "eval",
    ) -> None:
        super().__init__(threats, clean, steps, step_size, search_mode)

    def means(self, views: Views) -> Tensor:
        logits = self._logits(views)
        return self._risks(logits, views.y, worst_loss(logits, views.y))

    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        return means[-1], self._figures(means)
