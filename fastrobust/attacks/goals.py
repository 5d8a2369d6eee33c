"""What a search maximises.

A goal works on a layer's detached values, with its lanes one after another. `ascent` gives the
gradient from which the backward pass starts. `measure` gives each sample's score, and whether the
attack has succeeded, which outranks any score.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastrobust.engine.taps import Layer
from fastrobust.ops import rows

# Logits that span less than this leave softmax unable to tell the rivals apart.
_FLAT_SPREAD, _SHARP_SPREAD = 0.05, 10.0


def misclassified(logits: Tensor, y: Tensor) -> Tensor:
    """NaN or infinity is never a correct answer. Minus infinity only rules its class out."""
    return (logits.argmax(1) != y) | ~logits.amax(1).isfinite()


def without_class(logits: Tensor, y: Tensor) -> Tensor:
    return logits.scatter(1, y[:, None], -torch.inf)


def _pick(logits: Tensor, y: Tensor) -> Tensor:
    return logits.gather(1, y[:, None])[:, 0]


@dataclass(frozen=True)
class Misclassify:
    """Move away from the label or, if `targeted`, to the target class.

    Cross-entropy is ``softplus(m)`` for the log-odds m against the label, so ascending m gives the
    same steps and ranking. Unlike cross-entropy's, its gradient survives a confident model.

    Attributes:
        loss: ``"ce"``, ``"margin"``, or ``"rival"``, which raises the target's logit over the
            label's and counts any wrong class as a success.
    """

    loss: str = "ce"
    targeted: bool = False
    lanes: ClassVar[int] = 1
    layer: ClassVar[Layer] = None

    def ascent(self, logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
        anchor = target if self.targeted else y
        if self.loss == "ce":
            low, high = logits.aminmax(dim=1, keepdim=True)
            spread = (high - low).clamp(min=1e-30)
            sharp = torch.where(
                spread < _FLAT_SPREAD, (logits - low) / spread * _SHARP_SPREAD, logits
            )
            rivals = without_class(sharp, anchor).softmax(1)
        else:
            rival = target if self.loss == "rival" else without_class(logits, anchor).argmax(1)
            rivals = torch.zeros_like(logits).scatter_(1, rival[:, None], 1)
        away = rivals.scatter_(1, anchor[:, None], -1)
        return -away if self.targeted else away

    def measure(self, logits: Tensor, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        anchor = target if self.targeted else y
        if self.loss == "rival":
            rivals = _pick(logits, target)
        else:
            others = without_class(logits, anchor)
            rivals = others.logsumexp(1) if self.loss == "ce" else others.amax(1)
        margin, wrong = rivals - _pick(logits, anchor), misclassified(logits, anchor)
        return (-margin, ~wrong) if self.targeted else (margin, wrong)


@dataclass(frozen=True)
class Separate:
    """Drive a layer's values at two points apart, in l2: the variation of Dai et al. (2022)."""

    layer: Layer = None
    lanes: ClassVar[int] = 2

    def ascent(self, features: Tensor, y: Tensor, target: Tensor) -> Tensor:
        return rows.pair_ascent(features.reshape(2, len(y), -1))[1].view(features.shape)

    def measure(self, features: Tensor, y: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        distance = rows.pair_ascent(features.reshape(2, len(y), -1))[0]
        return distance, torch.zeros_like(y, dtype=torch.bool)


Goal = Misclassify | Separate
