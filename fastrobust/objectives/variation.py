"""The variation regulariser (Dai et al., 2022), and the paper's two uses of it."""

from typing import Any

import torch
from torch import Tensor

from fastrobust.attacks.configured import Adversary, configure
from fastrobust.attacks.goals import Separate
from fastrobust.attacks.pgd import PGD
from fastrobust.checks import check_amount
from fastrobust.engine.taps import Layer, check_layer
from fastrobust.objectives.base import Figures, Objective, Views
from fastrobust.objectives.single import AT, TRADES, TRAINING, Single


class Variation(Single):
    """``mean ||h(x1) - h(x2)||_2``, for the pair in the threat set that `variation_pair` finds.

    Args:
        layer: Where h is: None for the logits, a submodule's name, or ``input_of(name)``.
            The other arguments are those of `AT`.
    """

    def __init__(
        self,
        threat: Adversary,
        *,
        layer: Layer = None,
        steps: int | None = None,
        step_size: float | None = None,
        search_mode: str = "eval",
    ) -> None:
        check_layer(layer)
        self.layer = layer
        attack = configure(PGD, threat, TRAINING, steps=steps, step_size=step_size)
        super().__init__(attack, Separate(layer), search_mode)

    def __repr__(self) -> str:
        return self._summary(layer=self.layer)

    def means(self, views: Views) -> Tensor:
        first, second = (views.read(z, self.layer).reshape(len(z), -1) for z in views.points)
        return torch.linalg.vector_norm(first - second, dim=1).mean(0, keepdim=True)

    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        return means[0], {"variation": means[0]}


class ATVR(Objective):
    """``AT(threat) + lam * Variation(threat)``, searched as one batch of three lanes.

    Args:
        lam: The variation's weight. The paper's best values run from 0.1 to 5.
        steps: For both searches. ``steps=1`` is the paper's one-step variant, for l2.
    """

    def __init__(
        self,
        threat: Adversary,
        *,
        lam: float,
        layer: Layer = None,
        steps: int | None = None,
        step_size: float | None = None,
        search_mode: str = "eval",
    ) -> None:
        search: dict[str, Any] = {
            "steps": steps,
            "step_size": step_size,
            "search_mode": search_mode,
        }
        variation = Variation(threat, layer=layer, **search)
        super().__init__([(1.0, AT(threat, **search)), (check_amount("lam", lam), variation)])


class TRADESVR(Objective):
    """``TRADES(threat, beta=beta) + lam * Variation(threat)``. Its arguments are `ATVR`'s."""

    def __init__(
        self,
        threat: Adversary,
        *,
        lam: float,
        beta: float = 6.0,
        layer: Layer = None,
        steps: int | None = None,
        step_size: float | None = None,
        search_mode: str = "eval",
    ) -> None:
        search: dict[str, Any] = {
            "steps": steps,
            "step_size": step_size,
            "search_mode": search_mode,
        }
        trades, variation = (
            TRADES(threat, beta=beta, **search),
            Variation(threat, layer=layer, **search),
        )
        super().__init__([(1.0, trades), (check_amount("lam", lam), variation)])
