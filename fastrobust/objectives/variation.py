"""The variation regulariser (Dai et al., 2022), and the paper's two uses of it."""

from typing import Any

import torch
from torch import Tensor

from fastrobust.attacks.configured import Adversary, configure, threats_of
from fastrobust.attacks.goals import Separate
from fastrobust.attacks.job import Job
from fastrobust.attacks.pgd import PGD
from fastrobust.attacks.summed import Summed
from fastrobust.checks import check_amount
from fastrobust.engine.taps import Layer, check_layer
from fastrobust.objectives.base import Figures, Objective, Views
from fastrobust.objectives.single import AT, TRADES, TRAINING, Single, training_attack
from fastrobust.threats import L2, LPIPS, Linf, ReColor, StAdv


def _follows(authors: bool, attack: Adversary) -> bool:
    """The authors' code differs from the defaults only for PGD in l-infinity and l2."""
    return bool(authors) and type(attack.threat if type(attack) is PGD else attack) in (Linf, L2)


class Variation(Single):
    """``mean ||h(x1) - h(x2)||_2``, for the pair in the threat set that `variation_pair` finds.

    Args:
        layer: Where h is: None for the logits, a submodule's name, or ``input_of(name)``.
        only_correct: Search, and take the mean over, only the samples that the model gets right.
        authors: In l-infinity and l2, search as the paper's code does: in train mode, and along
            the sum of all the gradients so far. The other arguments are those of `AT`.
    """

    def __init__(
        self,
        threat: Adversary,
        *,
        layer: Layer = None,
        steps: int | None = None,
        step_size: float | None = None,
        search_mode: str = "eval",
        only_correct: bool = False,
        authors: bool = False,
    ) -> None:
        check_layer(layer)
        self.layer = layer
        attack = configure(training_attack, threat, TRAINING, steps=steps, step_size=step_size)
        super().__init__(attack, Separate(layer), search_mode)
        self.authors = _follows(authors, attack)
        if self.authors:
            (job,) = self.searches
            assert isinstance(job, Job)
            self.searches, self.search_mode = [Summed.of(job)], "train"
        self.only_correct, self.linear = bool(only_correct), not only_correct

    def __repr__(self) -> str:
        return self._summary(layer=self.layer, **({"authors": True} if self.authors else {}))

    def _counted(self, views: Views) -> Tensor | None:
        return views.attacked

    def means(self, views: Views) -> Tensor:
        first, second = (views.read(z, self.layer).reshape(len(z), -1) for z in views.points)
        gaps, counted = torch.linalg.vector_norm(first - second, dim=1), self._counted(views)
        counted = torch.ones_like(gaps) if counted is None else counted.to(gaps.dtype)
        return torch.stack([(gaps * counted).mean(), counted.mean()])

    def value(self, means: Tensor) -> tuple[Tensor, Figures]:
        variation = means[0] / means[1].where(means[1] > 0, 1)
        return variation, {"variation": variation}


class PerceptualVariation(Variation):
    """The mean is over the whole batch, with both points of an unsearched sample at its image."""

    def _counted(self, views: Views) -> None:
        return None


class ATVR(Objective):
    """``AT(threat) + lam * Variation(threat)``, searched as one batch of three lanes.

    Args:
        lam: The variation's weight. The paper's best values run from 0.1 to 5.
        steps: For both searches. ``steps=1`` is the paper's one-step variant, for l2.
        only_correct: As for `AT` and `Variation`. By default it is true for StAdv and ReColor, as
            in the authors' code.
        authors: As for `Variation`. The adversarial point is searched in train mode too.
    """

    _ONLY_CORRECT: tuple[type, ...] = StAdv, ReColor

    def __init__(
        self,
        threat: Adversary,
        *,
        lam: float,
        layer: Layer = None,
        steps: int | None = None,
        step_size: float | None = None,
        search_mode: str = "eval",
        only_correct: bool | None = None,
        authors: bool = False,
    ) -> None:
        if only_correct is None:
            only_correct = any(isinstance(t, self._ONLY_CORRECT) for t in threats_of(threat))
        search: dict[str, Any] = {
            "steps": steps,
            "step_size": step_size,
            "search_mode": search_mode,
            "only_correct": only_correct,
        }
        variation = self._variation(threat, layer, search | {"authors": authors})
        search["search_mode"] = variation.search_mode
        super().__init__([(1.0, AT(threat, **search)), (check_amount("lam", lam), variation)])

    def _variation(self, threat: Adversary, layer: Layer, search: dict[str, Any]) -> Variation:
        return Variation(threat, layer=layer, **search)


class PATVR(ATVR):
    """Perceptual adversarial training (Laidlaw et al., 2021) with the variation. ``lam=0`` is PAT.

    An `LPIPS` threat is searched by Fast-LPA and Fast-LPV, by default only for the samples that
    the model gets right. The rest enter clean, and count in both means. The arguments are `ATVR`'s.
    """

    _ONLY_CORRECT = (LPIPS,)

    def _variation(self, threat: Adversary, layer: Layer, search: dict[str, Any]) -> Variation:
        if not any(isinstance(t, LPIPS) for t in threats_of(threat)):
            raise TypeError(f"PATVR takes an LPIPS threat, but got {threat!r}. Use ATVR for that.")
        return PerceptualVariation(threat, layer=layer, **search)


class TRADESVR(Objective):
    """``TRADES(threat, beta=beta) + lam * Variation(threat)``. Its arguments are `ATVR`'s.

    With `authors`, the search of TRADES keeps its mode, and its l2 steps are ``2 * eps / steps``.
    """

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
        authors: bool = False,
    ) -> None:
        search: dict[str, Any] = {
            "steps": steps,
            "step_size": step_size,
            "search_mode": search_mode,
        }
        variation = Variation(threat, layer=layer, authors=authors, **search)
        if authors and type(threat) is L2 and step_size is None:
            search["step_size"] = 2 * threat.eps / (steps or TRAINING["steps"])
        trades = TRADES(threat, beta=beta, **search)
        super().__init__([(1.0, trades), (check_amount("lam", lam), variation)])
