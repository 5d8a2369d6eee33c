"""Images that a short transport of pixel mass reaches (Wong et al., 2019; Wu et al., 2020)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastrobust.ops import field
from fastrobust.ops.transport import (
    HOME,
    PLACES,
    arrivals,
    at_destinations,
    distances,
    transport,
)
from fastrobust.threats.base import Noise
from fastrobust.threats.cube import SLACK, check_parameter, check_planes, peak_scaled, set_amount

_OCTAVES, _HALVINGS = 16, 10  # The price is found to 1%, and the plan is then scaled to the budget.
_CHAIN = 3  # Mass may pass through this many full pixels, less one.
_ROUNDING = 1e-5


def _admit(moves: Tensor, mass: Tensor) -> Tensor:
    """Turn back what would take a pixel above 1. Each round frees room for the next."""
    inflow, admitted = arrivals(moves).clamp(min=1e-30), moves[:, :0]
    for _ in range(_CHAIN):
        room = 1 - mass + admitted.sum(1)
        admitted = at_destinations((room / inflow).clamp(0, 1)).mul_(moves)
    return admitted


@dataclass(frozen=True, repr=False)
class Wasserstein:
    """Each pixel sends its mass to places in its 5 x 5 window, and no pixel ends above 1.

    The parameter is the plan (N, C, 25, H, W). Mass stays in its channel and in the image.

    Attributes:
        eps: The bound on the distance that mass travels, in pixels, averaged over all the mass.
    """

    eps: float

    recordable: ClassVar[bool] = True
    pgd_random_start: ClassVar[bool] = False
    step_share: ClassVar[float] = 0.01 / 0.25
    step_span: ClassVar[float] = (
        0.25  # Steps are in mass. Longer ones than twice this gain nothing.
    )

    def __post_init__(self) -> None:
        set_amount(self, "eps")

    def __repr__(self) -> str:
        return f"Wasserstein({self.eps:g} pixels per unit of mass)"

    def start(self, x: Tensor, noise: Noise | None) -> Tensor:
        check_planes(self, x)
        plan = x.new_zeros(*x.shape[:2], PLACES, *x.shape[2:])
        plan[:, :, HOME] = x
        if noise is None:
            return plan
        pull = at_destinations(noise.uniform(*x.shape[1:]).flatten(0, 1))
        return self.project(plan + pull.view_as(plan), x)

    def direction(self, grad: Tensor, plan: Tensor, x: Tensor) -> Tensor:
        return peak_scaled(grad)

    def project(self, plan: Tensor, x: Tensor) -> Tensor:
        """The nearest plan within the budget, less what would overfill a pixel."""
        check_parameter(self, plan, x, x.shape[1], PLACES, *x.shape[2:])
        wish, mass = plan.detach().flatten(0, 1).contiguous(), x.flatten(0, 1)
        budget = self.eps * x.flatten(1).sum(1)

        def trial(price: Tensor, keep: bool = False) -> tuple[Tensor, Tensor]:
            prices = price[:, None].expand(x.shape[:2]).flatten()
            found, cost = transport(wish, mass, prices, keep)
            return found, cost.reshape(len(x), -1).sum(1)

        least, most = wish.view(len(x), -1).aminmax(dim=1)
        high, low = most - least + 1, torch.zeros_like(budget)  # Nothing moves at the higher.
        for halving in range(1, _HALVINGS + 1):
            middle = high * 2 ** (-_OCTAVES / 2**halving)
            dear = trial(middle)[1] <= budget
            high, low = middle.where(dear, high), low.where(dear, middle)
        moves, cost = trial(low, keep=True)
        moves[:, HOME].zero_()
        moves.view(len(x), -1).mul_((budget / cost).nan_to_num(0).clamp(max=1)[:, None])
        moves = _admit(moves, mass)
        moves[:, HOME] = (mass - moves.sum(1)).clamp(min=0)
        return moves.view_as(plan)

    def render(self, plan: Tensor, x: Tensor) -> Tensor:
        return field.clip(arrivals(plan.flatten(0, 1)).view(x.shape), 0, 1)

    def check(self, plan: Tensor, x: Tensor) -> Tensor:
        plan, mass = plan.flatten(0, 1), x.flatten(0, 1)
        outside = at_destinations(torch.ones_like(mass[:1])) == 0
        sound = ((plan >= 0) & ~(outside & (plan > 0))).all(1)
        sound &= ((plan.sum(1) - mass).abs() <= _ROUNDING) & (arrivals(plan) <= 1 + _ROUNDING)
        cost = (plan * distances(plan)).sum(1).reshape(len(x), -1).sum(1, dtype=torch.float64)
        budget = self.eps * x.flatten(1).sum(1, dtype=torch.float64)
        return sound.reshape(len(x), -1).all(1) & (cost <= budget * SLACK)
