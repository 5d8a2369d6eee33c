"""Adversarial training (Madry et al., 2018), and its variation regulariser (Dai et al., 2022)."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.attacks.goals import Separate, misclassified
from fastrobust.attacks.pgd import PGD, configure
from fastrobust.checks import check_amount
from fastrobust.engine.inputs import hard
from fastrobust.engine.taps import Layer, check_layer
from fastrobust.objectives.base import Objective, Read, Term
from fastrobust.threats import Linf, Threat

_PAPER = {"steps": 10, "keep": "last"}


class AT(Term):
    """Cross-entropy at the point that PGD finds.

    Args:
        threat: A threat, searched for 10 steps by default, or a configured attack.
        search_mode: ``"eval"``, or ``"train"`` to search in the model's own mode as the paper's
            code does. That takes the plain path, and leaves BatchNorm's statistics as they were.
    """

    def __init__(
        self,
        threat: Threat | PGD,
        *,
        steps: int | None = None,
        step_size: float | None = None,
        search_mode: str = "eval",
    ) -> None:
        attack = configure(threat, _PAPER, steps=steps, step_size=step_size)
        if attack.steps == 1 and isinstance(attack.threat, Linf):
            warnings.warn(
                "One-step training works for l2 only (Dai et al., 2022, Table 12). Under "
                "l-infinity a model can learn to defeat that step and nothing else. Use more.",
                stacklevel=2,
            )
        super().__init__(attack.job(), search_mode)

    def __repr__(self) -> str:
        return self._describe()

    def value(
        self, read: Read, points: Sequence[Tensor], y: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        logits = read(points[0], None)
        loss, accuracy = (
            F.cross_entropy(logits, y),
            (~misclassified(logits, hard(y))).float().mean(),
        )
        return loss, {"adversarial_loss": loss, "adversarial_accuracy": accuracy}


class Variation(Term):
    """``mean ||h(x1) - h(x2)||_2``, for the pair in the threat set that `variation_pair` finds.

    Args:
        layer: Where h is: None for the logits, a submodule's name, or ``input_of(name)``.
            The other arguments are those of `AT`.
    """

    def __init__(
        self,
        threat: Threat | PGD,
        *,
        layer: Layer = None,
        steps: int | None = None,
        step_size: float | None = None,
        search_mode: str = "eval",
    ) -> None:
        check_layer(layer)
        attack = configure(threat, _PAPER, steps=steps, step_size=step_size)
        super().__init__(attack.job(Separate(layer)), search_mode)

    def __repr__(self) -> str:
        return self._describe(layer=self.job.goal.layer)

    def value(
        self, read: Read, points: Sequence[Tensor], y: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        first, second = (read(point, self.job.goal.layer).reshape(len(y), -1) for point in points)
        variation = torch.linalg.vector_norm(first - second, dim=1).mean()
        return variation, {"variation": variation}


class ATVR(Objective):
    """``AT(threat) + lam * Variation(threat)``, searched as one batch of three lanes.

    Args:
        lam: The variation's weight. The paper's best values run from 0.1 to 5.
        steps: For both searches. ``steps=1`` is the paper's one-step variant, for l2.
    """

    def __init__(
        self,
        threat: Threat | PGD,
        *,
        lam: float,
        layer: Layer = None,
        steps: int | None = None,
        step_size: float | None = None,
        search_mode: str = "eval",
    ) -> None:
        attack = AT(threat, steps=steps, step_size=step_size, search_mode=search_mode)
        variation = Variation(
            threat, layer=layer, steps=steps, step_size=step_size, search_mode=search_mode
        )
        super().__init__([(1.0, attack), (check_amount("lam", lam), variation)])
