"""What a search maximises.

A goal works on a layer's detached values, with its lanes one after another. `aim` gives what it
compares them with, as `target`. `ascent` gives the gradient from which the backward pass starts,
up to a positive factor for each sample. `measure` gives each sample's score, and whether the attack
has succeeded, which outranks any score.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastrobust.engine.state import autocast_dtype
from fastrobust.engine.taps import Layer
from fastrobust.ops import rows

_FLOAT32_SLACK = 1e-4  # Ten times the fast path's usual error.
GIVEN = -1


def misclassified(logits: Tensor, y: Tensor) -> Tensor:
    """NaN or infinity is never a correct answer. Minus infinity only rules its class out."""
    return (logits.argmax(1) != y) | ~logits.amax(1).isfinite()


def without_class(logits: Tensor, y: Tensor) -> Tensor:
    return logits.scatter(1, y[:, None], -torch.inf)


def pick(logits: Tensor, y: Tensor) -> Tensor:
    return logits.gather(1, y[:, None])[:, 0]


def ranked_rivals(logits: Tensor, y: Tensor) -> Tensor:
    """The wrong classes (N, K - 1), the likeliest first."""
    order = logits.nan_to_num().scatter(1, y[:, None], -torch.inf)
    return order.argsort(dim=1, descending=True, stable=True)[:, :-1]


def rounding_slack(logits: Tensor, y: Tensor) -> Tensor:
    """A margin (N,) that other kernels, or the model in float32, would not reverse.

    It is a share of the label's or the best rival's logit. Others may be huge, to mask a class.
    """
    dtype = autocast_dtype(logits.device)
    share = _FLOAT32_SLACK if dtype is None else 4 * torch.finfo(dtype).eps
    pair = torch.stack([pick(logits, y), without_class(logits, y).amax(1)])
    return share * pair.nan_to_num(0, 0, 0).abs().amax(0)


@dataclass(frozen=True)
class Misclassify:
    """Move away from the label or, if `targeted`, to the target class.

    Cross-entropy is ``softplus(m)`` for the log-odds m against the label, so ascending m gives the
    same steps and ranking. Unlike cross-entropy's, its gradient survives a confident model.

    Attributes:
        loss: ``"ce"``, ``"margin"``, or ``"dlr"``: the margin over the spread of the top logits.
        rival: Head for the wrong class of this rank on the clean image, and count any wrong class
            as a success. The margin is then that class's logit less the label's. `GIVEN` takes
            the search's targets as the rivals.
    """

    loss: str = "ce"
    targeted: bool = False
    rival: int | None = None
    lanes: ClassVar[int] = 1
    layer: ClassVar[Layer] = None

    @property
    def needs_clean(self) -> bool:
        return self.rival not in (None, GIVEN)

    def aim(self, y: Tensor, target: Tensor, clean: Tensor) -> Tensor:
        return ranked_rivals(clean, y)[:, self.rival] if self.needs_clean else target

    @property
    def _towards(self) -> bool:
        """Whether the loss is one class's lead over all the others, and not their lead over it."""
        return self.targeted or (self.rival is not None and self.loss == "ce")

    def _spread(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """DLR's denominator and its gradient. It is 1 where there are too few finite logits."""
        aimed = self.targeted or self.rival is not None
        weights = (1.0, 0.0, -0.5, -0.5) if aimed else (1.0, 0.0, -1.0)
        slope = torch.zeros_like(logits)
        if logits.shape[1] < len(weights):
            return torch.ones_like(logits[:, 0]), slope
        top, classes = logits.topk(len(weights))
        for rank, weight in enumerate(weights):
            slope.scatter_(1, classes[:, rank, None], weight)
        spread = top[:, 0] - top[:, 2:].mean(1)
        usable = (spread > 0) & spread.isfinite()
        return spread.where(usable, 1), slope * usable[:, None]

    def _margin(self, logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
        anchor = target if self._towards else y
        if self.loss == "ce":
            others = without_class(logits, anchor).logsumexp(1)
        elif self.rival is None:
            others = without_class(logits, anchor).amax(1)
        else:
            others = pick(logits, target)
        return pick(logits, anchor) - others if self._towards else others - pick(logits, anchor)

    def ascent(self, logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
        anchor = target if self._towards else y
        if self.loss == "ce":
            return rows.log_odds_ascent(logits, anchor, -1.0 if self._towards else 1.0)
        other = without_class(logits, anchor).argmax(1) if self.rival is None else target
        others = torch.zeros_like(logits).scatter_(1, other[:, None], 1)
        away = others.scatter_(1, anchor[:, None], -1)
        up = -away if self._towards else away
        if self.loss == "dlr":
            spread, slope = self._spread(logits)
            up -= (self._margin(logits, y, target) / spread).nan_to_num(0, 0, 0)[:, None] * slope
        return up

    def measure(self, logits: Tensor, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        score = self._margin(logits, y, target)
        if self.loss == "dlr":
            score = score / self._spread(logits)[0]
        return score, ~misclassified(logits, target) if self.targeted else misclassified(logits, y)


@dataclass(frozen=True)
class Diverge:
    """Raise KL(p(x) || p(z)), from the clean image's prediction: the search of TRADES."""

    lanes: ClassVar[int] = 1
    layer: ClassVar[Layer] = None
    needs_clean: ClassVar[bool] = True

    def aim(self, y: Tensor, target: Tensor, clean: Tensor) -> Tensor:
        return clean.log_softmax(1)

    def ascent(self, logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
        """p(z) - p(x). Rounding would lose the top class's entry, so it follows from the rest.

        Where the two predictions are equal any direction ascends, and the rivals' is taken.
        """
        top = target.argmax(1)
        here, there = (without_class(t, top) for t in (logits.log_softmax(1), target))
        scale = torch.maximum(here, there).amax(1, keepdim=True)
        here, there = (here - scale).exp(), (there - scale).exp()
        gap = torch.where((here == there).all(1, keepdim=True), here, here - there)
        return gap.scatter_(1, top[:, None], -gap.sum(1, keepdim=True))

    def measure(self, logits: Tensor, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return divergence(target, logits.log_softmax(1)), torch.zeros_like(y, dtype=torch.bool)


def divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p || q) for each sample. A class that p rules out adds nothing, to it or its gradient."""
    possible = log_p != -torch.inf
    return (log_p.exp() * (log_p.where(possible, 0) - log_q.where(possible, 0))).sum(1)


@dataclass(frozen=True)
class Separate:
    """Drive a layer's values at two points apart, in l2: the variation of Dai et al. (2022)."""

    layer: Layer = None
    lanes: ClassVar[int] = 2
    needs_clean: ClassVar[bool] = False

    def aim(self, y: Tensor, target: Tensor, clean: Tensor) -> Tensor:
        return target

    def ascent(self, features: Tensor, y: Tensor, target: Tensor) -> Tensor:
        return rows.pair_ascent(features.reshape(2, len(y), -1))[1].view(features.shape)

    def measure(self, features: Tensor, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        distance = rows.pair_ascent(features.reshape(2, len(y), -1))[0]
        return distance, torch.zeros_like(y, dtype=torch.bool)


@dataclass(frozen=True)
class Distance:
    """Take a layer's values away from the targets in l2 or, with a `sign` of -1, to them."""

    layer: Layer = None
    sign: int = 1
    lanes: ClassVar[int] = 1
    needs_clean: ClassVar[bool] = False

    def aim(self, y: Tensor, target: Tensor, clean: Tensor) -> Tensor:
        return target

    def ascent(self, features: Tensor, y: Tensor, target: Tensor) -> Tensor:
        up = rows.pair_ascent(torch.stack([features, target]).flatten(2))[1][0]
        return self.sign * up.view(features.shape)

    def measure(self, features: Tensor, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        distance = (features - target).flatten(1).norm(dim=1)
        return self.sign * distance, torch.zeros_like(y, dtype=torch.bool)


Goal = Misclassify | Diverge | Separate | Distance
