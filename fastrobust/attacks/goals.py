"""What a search maximises."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fastrobust.engine.taps import Layer
from fastrobust.ops import rows

# Logits that span less than this leave softmax unable to tell the rivals apart.
_FLAT_SPREAD, _SHARP_SPREAD = 0.05, 10.0


class Progress(NamedTuple):
    """A goal's state at one iterate.

    Attributes:
        score: The value to maximise, (N,).
        success: Whether the attack has succeeded, (N,). Success outranks any score.
        output: With `cotangent`, where to start the backward pass that gives the ascent.
    """

    score: Tensor
    success: Tensor
    output: Tensor
    cotangent: Tensor


def misclassified(logits: Tensor, y: Tensor) -> Tensor:
    """NaN or infinity is never a correct answer. Minus infinity only rules its class out."""
    return (logits.argmax(1) != y) | ~logits.amax(1).isfinite()


def _margin(logits: Tensor, y: Tensor, soft: bool) -> Tensor:
    """How far the other classes are above class y: by their maximum, or their log-sum-exp."""
    others = logits.scatter(1, y[:, None], -torch.inf)
    return (others.logsumexp(1) if soft else others.amax(1)) - logits.gather(1, y[:, None])[:, 0]


@dataclass(frozen=True)
class Misclassify:
    """Move away from the label or, if `targeted`, to the target class.

    Cross-entropy is ``softplus(m)`` for the soft margin m, so ascending m gives the same steps and
    the same ranking. Unlike cross-entropy's, its gradient does not vanish for a confident model.

    Attributes:
        loss: ``"ce"``, ``"margin"``, or ``"rival"``, which raises the target's logit over the
            label's and counts any wrong class as a success.
    """

    loss: str = "ce"
    targeted: bool = False
    lanes: ClassVar[int] = 1
    layer: ClassVar[Layer] = None

    def _score(self, logits: Tensor, y: Tensor, target: Tensor) -> Tensor:
        if self.loss == "rival":
            return (logits.gather(1, target[:, None]) - logits.gather(1, y[:, None]))[:, 0]
        if self.targeted:
            return -_margin(logits, target, self.loss == "ce")
        return _margin(logits, y, self.loss == "ce")

    def measure(self, output: Tensor, y: Tensor, target: Tensor) -> Progress:
        logits = output.to(torch.promote_types(output.dtype, torch.float32))
        values = logits.detach()
        if self.loss == "ce":
            spread = values.amax(1, keepdim=True) - values.amin(1, keepdim=True)
            flat = (spread < _FLAT_SPREAD) & (spread > 1e-30)
            logits = logits * torch.where(flat, _SHARP_SPREAD / spread, 1)
        ascent = self._score(logits, y, target)
        score = self._score(values, y, target) if self.loss == "ce" else ascent.detach()
        success = ~misclassified(values, target) if self.targeted else misclassified(values, y)
        return Progress(score.float(), success, ascent, torch.ones_like(score))


@dataclass(frozen=True)
class Separate:
    """Drive a layer's values at two points apart, in l2: the variation of Dai et al. (2022)."""

    layer: Layer = None
    lanes: ClassVar[int] = 2

    def measure(self, output: Tensor, y: Tensor, target: Tensor) -> Progress:
        features = output.reshape(2, len(y), -1).float()
        distance, cotangent = rows.pair_ascent(features.detach())
        return Progress(distance, torch.zeros_like(y, dtype=torch.bool), features, cotangent)


Goal = Misclassify | Separate
