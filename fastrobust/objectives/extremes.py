"""Two ways to train on l-infinity and l1 alone, which also protects in the norms between."""

import random

import torch
from torch import Tensor

from fastrobust.attacks.apgd import APGD
from fastrobust.attacks.configured import Configured
from fastrobust.attacks.goals import divergence, misclassified
from fastrobust.attacks.job import Search
from fastrobust.attacks.pgd import PGD, Each
from fastrobust.checks import check_amount
from fastrobust.engine.inputs import hard
from fastrobust.objectives.base import Figures, Views
from fastrobust.objectives.domains import Domains, Threats, worst_loss
from fastrobust.objectives.single import named_risk
from fastrobust.threats import Linf, Threat
from fastrobust.threats.lp import is_fused


def _attack(threat: Threat, **settings: object) -> Configured:
    """Both papers' attack: APGD from the clean image. Threats other than lp balls get PGD."""
    if is_fused(threat):
        return APGD(threat, random_start=False, **settings)  # type: ignore[arg-type]
    return PGD(threat, **settings)  # type: ignore[arg-type]


class EAT(Domains):
    """Extreme-norm training (Croce and Hein, 2022): cross-entropy under one threat for each batch.

    The threat is drawn in proportion to its training error so far, or uniformly until each has
    been tried. A bare lp threat is searched for 10 steps of APGD. The arguments are those of `Avg`.

    Attributes:
        memory: For each threat, the samples misclassified and the samples seen.
    """

    def __init__(
        self,
        threats: Threats,
        *,
        steps: Each[int] = None,
        step_size: Each[float] = None,
        search_mode: str = "eval",
    ) -> None:
        super().__init__(threats, False, steps, step_size, search_mode, _attack, {"steps": 10})
        self.memory, self._drawn = self.memory.new_zeros(len(self.attacks), 2), 0

    def __repr__(self) -> str:
        return self._describe(self.attacks)

    def choose(self, seed: int) -> list[Search]:
        wrong, seen = self.memory.T
        # Smoothed, since a threat with no errors so far would never be drawn again.
        odds = ((wrong + 1) / (seen + 2)).tolist() if seen.all() else None
        (self._drawn,) = random.Random(seed).choices(range(len(self.searches)), odds)
        return [self.searches[self._drawn]]

    def means(self, views: Views) -> Tensor:
        return self._risks(self._logits(views), views.y)

    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        return means[0], named_risk(self.names[self._drawn], means)

    def remember(self, means: Tensor, count: int) -> None:
        tally = torch.zeros_like(self.memory)
        tally[self._drawn] = tally.new_tensor([round((1 - float(means[1])) * count), count])
        self.memory = self.memory + tally


class RAMP(Domains):
    """`Max` over two threats, plus `lam` times a KL between them (Jiang and Singh, 2024).

    The KL is from the prediction under the source threat to that under the other, averaged over
    the samples that withstand the source. The source is the l-infinity threat, or else the first.
    Threats are searched as by `EAT`. From scratch, the paper adds `GradientProjection`.

    Args:
        lam: The paper uses 1.5 to fine-tune, and 5 from scratch.
    """

    linear = False

    def __init__(
        self,
        threats: Threats,
        *,
        lam: float = 1.5,
        steps: Each[int] = None,
        step_size: Each[float] = None,
        search_mode: str = "eval",
    ) -> None:
        self.lam = check_amount("lam", lam)
        super().__init__(threats, False, steps, step_size, search_mode, _attack, {"steps": 10})
        if len(self.attacks) != 2:
            raise ValueError(
                f"RAMP pairs two threats, but got {len(self.attacks)}. The paper's are l-infinity "
                "and l1, such as [Linf(8 / 255), L1(12)]."
            )
        cubes = [any(isinstance(t, Linf) for t in attack.threats) for attack in self.attacks]
        self._source = int(cubes == [False, True])

    def __repr__(self) -> str:
        return self._describe(self.attacks, lam=self.lam)

    def means(self, views: Views) -> Tensor:
        logits = self._logits(views)
        source, other = logits[self._source], logits[1 - self._source]
        gaps = divergence(source.log_softmax(1), other.log_softmax(1))
        paired = gaps.where(~misclassified(source, hard(views.y)), 0).mean()
        return self._risks(logits, views.y, worst_loss(logits, views.y), paired)

    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        withstood = means[2 * self._source + 1].detach()
        pairing = means[-1] / withstood.where(withstood > 0, 1)
        return means[-2] + self.lam * pairing, self._figures(means) | {"pairing": pairing}
