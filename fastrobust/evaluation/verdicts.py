"""Attacks a pool of samples stage by stage, and decides which of them are broken."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastrobust.attacks.blind import blind_search
from fastrobust.attacks.driver import search
from fastrobust.attacks.goals import Misclassify, misclassified, without_class
from fastrobust.attacks.job import Found, Job
from fastrobust.attacks.pgd import PGD
from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.network import any_batch
from fastrobust.engine.plan import plain_forward
from fastrobust.engine.survey import survey
from fastrobust.threats import L1, Threat
from fastrobust.threats.lp import is_fused

_RIVALS = 9
_WIDEN = 6.0


@dataclass(frozen=True)
class Stage:
    """A job for the samples still standing. `rival` ranks its target among the wrong classes."""

    job: Job
    rival: int = 0


def stages(attack: Threat | PGD, classes: int) -> list[Stage]:
    """A configured attack as it is. For a threat, a ladder of PGD runs.

    They ascend cross-entropy, each likely rival class's logit, and the margin. For an lp ball the
    last one comes in from a far larger radius, and so also shows when local gradients mislead.
    """
    if isinstance(attack, PGD):
        return [Stage(attack.job())]
    first = Job(Misclassify("ce"), attack, 30, keep="best")
    if not isinstance(attack, L1):  # Its default steps shrink already.
        first = replace(first, step_size=2 * attack.eps, schedule="cosine")
    aimed = replace(first, goal=Misclassify("rival"), steps=20, random_start=False)
    rivals = [Stage(aimed, rank) for rank in range(min(classes - 1, _RIVALS))]
    last = replace(first, goal=Misclassify("margin"), steps=50)
    ladder = [Stage(first), *rivals, Stage(last)]
    if is_fused(attack):
        size = last.step_size and attack.eps
        ladder.append(Stage(replace(last, steps=100, step_size=size, widen=_WIDEN)))
    return ladder


def describe(attack: Threat | PGD, classes: int) -> str:
    if isinstance(attack, PGD):
        return repr(attack)
    steps = [stage.job.steps for stage in stages(attack, classes)]
    return f"{attack!r}: up to {len(steps)} runs of PGD, {sum(steps)} steps in all"


@dataclass(frozen=True)
class Judge:
    """The user's own model in eval mode and in full float32, which has the last word."""

    classifier: Classifier
    batch_size: int
    precision: str
    seed: int

    def logits(self, images: Tensor) -> Tensor:
        forward = any_batch(plain_forward(self.classifier, ()), survey(self.classifier, images))
        with torch.no_grad(), state.exact(images.device):
            return torch.cat([forward(batch)[0] for batch in images.split(self.batch_size)])


class Pool:
    """Samples under one attack. A sample leaves the search once the judge has misclassified it.

    Attributes:
        blind: The samples that were left standing without ever having had a gradient.
        misled: How many samples withstood every local ascent, and then fell to the wide one.
    """

    def __init__(
        self, judge: Judge, x: Tensor, y: Tensor, logits: Tensor, positions: Tensor
    ) -> None:
        self._judge, self._x, self._y, self._positions = judge, x, y, positions
        self._rivals = without_class(logits, y).argsort(descending=True, stable=True)
        self.robust, self.examples = ~misclassified(logits, y), x.clone()
        self.blind, self.misled = self.robust.clone(), 0

    def _batches(self, chosen: Tensor) -> tuple[Tensor, ...]:
        return chosen.nonzero()[:, 0].split(self._judge.batch_size) if chosen.any() else ()

    def _settle(self, rows: Tensor, found: Found, threat: Threat) -> None:
        if outside := int((~threat.check(found.parameter[:, 0], self._x[rows])).sum()):
            raise ValueError(
                f"{threat!r} gave {outside} results that fail its own check(). Make its project() "
                "and check() describe the same set."
            )
        self.examples[rows] = found.image[:, 0]
        self.robust[rows] = ~misclassified(self._judge.logits(found.image[:, 0]), self._y[rows])
        self.blind[rows] &= ~found.moved

    def attack(self, ladder: list[Stage]) -> None:
        judge, threat = self._judge, ladder[0].job.threat
        precision = state.autocast(judge.precision, self._x.device)
        for number, stage in enumerate(ladder):
            for rows in self._batches(self.robust):
                labels, positions = (
                    (self._y[rows], self._rivals[rows, stage.rival]),
                    self._positions[rows.cpu()],
                )
                with precision:
                    (found,) = search(
                        judge.classifier,
                        self._x[rows],
                        [stage.job],
                        judge.seed + number,
                        *labels,
                        positions,
                    )
                self._settle(rows, found, threat)
                self.misled += int((~self.robust[rows]).sum()) if stage.job.wide_steps else 0
        self.blind &= self.robust
        for rows in self._batches(self.blind):
            with state.exact(self._x.device):
                positions = self._positions[rows.cpu()]
                found = blind_search(
                    judge.classifier, self._x[rows], self._y[rows], threat, judge.seed, positions
                )
            self._settle(rows, found, threat)
