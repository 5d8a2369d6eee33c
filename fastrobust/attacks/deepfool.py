"""DeepFool (Moosavi-Dezfooli et al., 2016) in l-infinity: steps to the nearest linear boundary."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.attacks.configured import Standalone, configure, of_kind
from fastrobust.attacks.goals import (
    Misclassify,
    misclassified,
    ranked_rivals,
    rounding_slack,
)
from fastrobust.attacks.job import Found
from fastrobust.attacks.linear import boundaries, copies_for
from fastrobust.checks import check_amount, check_count
from fastrobust.engine.network import Network
from fastrobust.engine.rewrite import Forward
from fastrobust.engine.tape import Pass
from fastrobust.threats import Linf, Threat

_EXTRA = 1e-4  # Added to each step, so that a point on the boundary still moves.


def _nearest(latest: Pass, y: Tensor, rivals: Tensor) -> tuple[Tensor, Tensor]:
    """The distance to the nearest rival's linearised boundary, and that margin's gradient."""
    normal = torch.zeros_like(latest.images[: len(y)]).flatten(1)
    distance = torch.full_like(normal[:, 0], torch.inf)
    for _, leads, slopes in boundaries(latest, y, rivals):
        lengths = slopes.abs().sum(2)
        if not lengths.isfinite().all():
            lengths = slopes.nan_to_num_(0, 0, 0).abs().sum(2)
        least, which = (leads.abs() / lengths).nan_to_num(torch.inf, torch.inf).min(0)
        nearer = (least < distance).nonzero()[:, 0]
        normal[nearer], distance = slopes[which[nearer], nearer], distance.minimum(least)
    return distance, normal


@dataclass(frozen=True, repr=False)
class DeepFool(Standalone):
    """DeepFool with fixed settings. A sample stops once it is misclassified.

    Attributes:
        threat: An l-infinity ball, which the result stays in, overshoot included.
        overshoot: The share by which the summed steps are lengthened, to cross the boundary.
        rivals: Consider only this many wrong classes, the likeliest ones. Each costs a backward
            pass per step. By default all are considered.
    """

    threat: Threat
    _: KW_ONLY
    steps: int = 50
    overshoot: float = 0.02
    rivals: int | None = None

    def __post_init__(self) -> None:
        if type(self.threat) is not Linf:
            raise TypeError(f"DeepFool takes a Linf threat, but got {self.threat!r}.")
        check_count("steps", self.steps)
        object.__setattr__(self, "overshoot", check_amount("overshoot", self.overshoot))
        if self.rivals is not None:
            check_count("rivals", self.rivals)

    @property
    def threats(self) -> tuple[Threat, ...]:
        return (self.threat,)

    @property
    def passes(self) -> int:
        return min(self.steps, 10) * (self.rivals or 9) // 2 + 1

    def run(self, network: Network, x: Tensor, y: Tensor, keys: Tensor) -> Found:
        return Found.of(*network.run(partial(self._walk, network), None, 1, [x, y], []))

    def _walk(
        self, network: Network, forward: Forward, samples: Sequence[Tensor], _: Sequence[Tensor]
    ) -> list[Tensor]:
        (x, y), independent, (classes,) = samples, network.facts.independent, network.facts.output
        eps, stretch = self.threat.eps, 1 + self.overshoot
        wanted = min(self.rivals or classes, classes - 1)
        z, offset, score = x.clone(), torch.zeros_like(x).flatten(1), x.new_zeros(len(x))
        success, moved, done = torch.zeros(3, len(x), dtype=torch.bool, device=x.device)
        for step in range(self.steps + 1):
            rows = (~done if independent else torch.ones_like(done)).nonzero()[:, 0]
            points = z[rows]
            copies = copies_for(network, points, wanted) if step < self.steps else 1
            latest = Pass(forward, torch.cat([points] * copies))
            logits, labels = latest.outputs[0][: len(rows)], y[rows]
            score[rows], success[rows] = Misclassify("margin").measure(logits, labels, labels)
            if not step:
                rivals, slack = ranked_rivals(logits, y)[:, :wanted], rounding_slack(logits, y)
            unsure = (score[rows] <= slack[rows]) & bool(step)
            done[rows] |= misclassified(logits, labels) & ~unsure
            if step == self.steps or done.all():
                break
            distance, normal = _nearest(latest, labels, rivals[rows])
            length = (distance + _EXTRA).where(distance.isfinite() & ~done[rows], 0)
            before = offset[rows]
            pushed = before.addcmul(normal.sign(), stretch * length[:, None]).clamp_(-eps, eps)
            moved[rows] |= length > 0
            done[rows] |= before.sub_(pushed).abs_().amax(1) == 0  # Later steps would be the same.
            offset[rows], z[rows] = pushed, x[rows].add_(pushed.view(-1, *x.shape[1:])).clamp_(0, 1)
            if done.all():
                break
        return [z, score, success, moved]


def deepfool(
    model: nn.Module,
    x: Any,
    y: Any,
    threat: Threat | DeepFool,
    *,
    steps: int | None = None,
    overshoot: float | None = None,
    rivals: int | None = None,
) -> Tensor:
    """Attack a batch with `DeepFool`, by default for up to 50 steps. It draws no noise.

    An image that is already misclassified comes back unchanged, and one that withstands the
    attack comes back as the last point tried.
    """
    attack = configure(
        DeepFool, of_kind(DeepFool, threat), {}, steps=steps, overshoot=overshoot, rivals=rivals
    )
    return attack(model, x, y, seed=0)
