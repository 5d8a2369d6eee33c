"""The l2 attack of Carlini and Wagner (2017), which looks for the nearest misclassified image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrobust.attacks.configured import Standalone
from fastrobust.attacks.goals import Misclassify, rounding_slack
from fastrobust.attacks.job import Found
from fastrobust.checks import check_amount, check_count
from fastrobust.engine.network import Network
from fastrobust.engine.rewrite import Forward
from fastrobust.engine.tape import Pass
from fastrobust.threats import L2, Threat

_INSIDE = 0.999999  # Keeps atanh finite at 0 and 1.
_PROGRESS = 0.999999
_FIRST_WEIGHT = 1e-3
_PIXEL_TRAVEL, _LEAP = 0.1, 2.5  # Over the root of the steps: the longest default step in z and v.
_MARGIN = Misclassify("margin")


class _Rows(NamedTuple):
    """The samples that a round still works on, as flat rows. Images are (tanh(v) + 1) / 2."""

    place: Tensor
    x: Tensor
    y: Tensor
    weight: Tensor
    slack: Tensor
    pace: Tensor
    v: Tensor
    mean: Tensor
    square: Tensor
    checked: Tensor
    going: Tensor


@dataclass
class _Best:
    """Each sample's nearest misclassified image so far, at first the clean one."""

    image: Tensor
    distance: Tensor


@dataclass(frozen=True, repr=False, kw_only=True)
class CW2(Standalone):
    """Minimises ``||z - x||^2 + c * max(the label's lead, 0)`` with Adam, searching for c.

    Attributes:
        steps: In each round. A sample leaves early if its loss stops falling before it succeeds.
        lr: Adam's rate, in the space of v = atanh(2z - 1). By default each sample's steps are a
            share of its distance from the boundary, and pixels at 0 or 1 move faster.
        rounds: Of the search for c, which starts at 0.001. It grows tenfold after each round
            that fails, and is bisected once one has succeeded.
        radius: If given, an image further than this from the clean one is no success.
    """

    steps: int = 100
    lr: float | None = None
    rounds: int = 9
    radius: float | None = None

    def __post_init__(self) -> None:
        check_count("steps", self.steps, least=2)
        check_count("rounds", self.rounds)
        for name in ("lr", "radius"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_amount(name, getattr(self, name)))
        if self.lr == 0:
            raise ValueError("lr is 0, so the attack would not move. Leave it out.")

    @property
    def threats(self) -> tuple[Threat, ...]:
        return () if self.radius is None else (L2(self.radius),)

    @property
    def passes(self) -> int:
        return self.steps * self.rounds // 2

    def run(self, network: Network, x: Tensor, y: Tensor, keys: Tensor) -> Found:
        loop = partial(self._bisect, network.facts.independent)
        return Found.of(*network.run(loop, None, 1, [x, y], []))

    def _bisect(
        self, independent: bool, forward: Forward, samples: Sequence[Tensor], _: Sequence[Tensor]
    ) -> list[Tensor]:
        images, y = samples
        x = images.flatten(1)
        clean = Pass(forward, images)
        logits = clean.outputs[0]
        (margin, wrong), slack = _MARGIN.measure(logits, y, y), rounding_slack(logits, y)
        slope = clean.gradient([_MARGIN.ascent(logits, y, y)]).flatten(1).nan_to_num(0, 0, 0)
        guess = ((slack - margin) / slope.double().norm(dim=1)).nan_to_num(torch.inf).float()
        best = _Best(x.clone(), x.new_full(y.shape, torch.inf).masked_fill_(wrong, 0))
        weight, start = x.new_full(y.shape, _FIRST_WEIGHT), ((2 * x - 1) * _INSIDE).atanh()
        low, high = torch.zeros_like(weight), torch.full_like(weight, torch.inf)
        place, unchecked = torch.arange(len(x), device=x.device), high

        def flat(z: Tensor) -> list[Tensor]:
            return forward(z.view(-1, *images.shape[1:]))

        for _round in range(self.rounds):
            moments = torch.zeros_like(x), torch.zeros_like(x)
            distance = best.distance.sqrt().where(best.distance.isfinite(), guess)
            pace = (distance / x.shape[1] ** 0.5).clamp(1e-6, _PIXEL_TRAVEL)[:, None]
            rows = _Rows(
                place, x, y, weight, slack, pace, start.clone(), *moments, unchecked, ~wrong
            )
            won = self._descend(flat, rows, best, independent)
            guess *= 1.5
            low, high = low.where(won, weight), weight.where(won, high)
            weight = torch.where(high.isfinite(), (low + high) / 2, 10 * weight)
        success = best.distance <= (torch.finfo().max if self.radius is None else self.radius**2)
        found = best.image.where(success[:, None], x).view(images.shape)
        return [found, -best.distance, success, slope.abs().amax(1) > 0]

    def _descend(self, forward: Forward, rows: _Rows, best: _Best, independent: bool) -> Tensor:
        """One round of Adam. Return which samples were misclassified in it."""
        won, interval = torch.zeros_like(rows.going), max(self.steps // 10, 1)
        patience = 2 * self.steps**0.5 if self.lr is None else 0  # For a pixel to leave 0 or 1.
        for step in range(self.steps):
            if step % interval == 1 % interval or not step:
                if not (count := int(rows.going.sum())):
                    break
                if independent and count < len(rows.going):
                    kept = rows.going.nonzero()[:, 0]
                    rows = _Rows(*(values.index_select(0, kept) for values in rows))
            z = (2 * rows.v).sigmoid_()
            latest, offset = Pass(forward, z), z - rows.x
            logits, distance = latest.outputs[0], offset.square().sum(1)
            margin, wrong = _MARGIN.measure(logits, rows.y, rows.y)
            lead = rows.slack - margin
            wrong &= ~(lead > 0) & rows.going
            won[rows.place] |= wrong
            nearer = (wrong & (distance < best.distance[rows.place])).nonzero()[:, 0]
            best.image[rows.place[nearer]] = z[nearer]
            best.distance[rows.place[nearer]] = distance[nearer]
            if step == self.steps - 1:
                break
            if not step % interval:
                loss = distance + rows.weight * lead.clamp(min=0)
                # Once across the boundary it swings about it, and still comes nearer.
                hopeful = (loss < _PROGRESS * rows.checked) | won[rows.place] | (step < patience)
                going = rows.going & hopeful
                rows = rows._replace(checked=loss, going=going)
            ascent = _MARGIN.ascent(logits, rows.y, rows.y) * (rows.weight * (lead > 0))[:, None]
            pull = latest.gradient([ascent]).nan_to_num(0, 0, 0)
            slope = (2 - 2 * z).mul_(z)  # dz/dv
            grad = offset.mul_(2).sub_(pull).mul_(slope)
            rows.mean.lerp_(grad, 0.1)
            rows.square.mul_(0.999).addcmul_(grad, grad, value=0.001)
            spread = rows.square.div(1 - 0.999 ** (step + 1)).sqrt_().add_(1e-8)
            if self.lr is None:
                spread *= slope.div_(rows.pace).clamp_(min=1 / _LEAP)
            rate = self.steps**-0.5 if self.lr is None else self.lr
            rows.v.addcdiv_(rows.mean, spread, value=-rate / (1 - 0.9 ** (step + 1)))
        return won


def carlini_wagner(
    model: nn.Module,
    x: Any,
    y: Any,
    *,
    steps: int = CW2.steps,
    lr: float | None = None,
    rounds: int = CW2.rounds,
    radius: float | None = None,
) -> Tensor:
    """Return the nearest misclassified image that `CW2` finds for each of `x`, or `x` if none.

    Without `radius` there is no bound on the distance. It draws no noise.
    """
    return CW2(steps=steps, lr=lr, rounds=rounds, radius=radius)(model, x, y, seed=0)
