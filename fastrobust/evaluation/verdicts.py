"""Attacks a pool of samples stage by stage, and decides which of them are broken."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fastrobust.attacks.blind import blind_search
from fastrobust.attacks.configured import Adversary, Configured
from fastrobust.attacks.driver import search
from fastrobust.attacks.goals import Misclassify, misclassified
from fastrobust.attacks.job import Found, Job, Search
from fastrobust.engine import state
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.network import any_batch
from fastrobust.engine.plan import plain_forward
from fastrobust.engine.survey import survey
from fastrobust.threats import L1
from fastrobust.threats.lp import is_fused

_RIVALS = 9
_WIDEN = 6.0


def stages(attack: Adversary, classes: int) -> list[Search]:
    """A configured attack as it is. For a threat, a ladder of PGD runs.

    They ascend cross-entropy, each likely rival class's logit, and the margin. For an lp ball the
    last one comes in from a far larger radius, and so also shows when local gradients mislead.
    """
    if isinstance(attack, Configured):
        return [attack.job()]
    first = Job(Misclassify("ce"), attack, 30, keep="best")
    if not isinstance(attack, L1):  # Its default steps shrink already.
        first = replace(first, step_size=2 * attack.eps, schedule="cosine")
    aims = (Misclassify("margin", rival=rank) for rank in range(min(classes - 1, _RIVALS)))
    last = replace(first, goal=Misclassify("margin"), steps=50)
    ladder = [
        first,
        *(replace(first, goal=aim, steps=20, random_start=False) for aim in aims),
        last,
    ]
    if is_fused(attack):
        size = last.step_size and attack.eps
        ladder.append(replace(last, steps=100, step_size=size, widen=_WIDEN))
    return list(ladder)


def describe(attack: Adversary, classes: int) -> str:
    if isinstance(attack, Configured):
        return repr(attack)
    steps = [job.steps for job in stages(attack, classes) if isinstance(job, Job)]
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
        self._clean = logits.float()
        self.robust, self.examples = ~misclassified(logits, y), x.clone()
        self.blind, self.misled = self.robust.clone(), 0

    def _batches(self, chosen: Tensor) -> tuple[Tensor, ...]:
        return chosen.nonzero()[:, 0].split(self._judge.batch_size) if chosen.any() else ()

    def _settle(self, rows: Tensor, found: Found, attack: Adversary) -> None:
        check = attack.allows if isinstance(attack, Configured) else attack.check
        if outside := int((~check(found.parameter[:, 0], self._x[rows])).sum()):
            raise ValueError(
                f"{attack!r} gave {outside} results that fail its own check(). Make its project() "
                "and check() describe the same set."
            )
        self.examples[rows] = found.image[:, 0]
        self.robust[rows] = ~misclassified(self._judge.logits(found.image[:, 0]), self._y[rows])
        self.blind[rows] &= ~found.moved

    def attack(self, attack: Adversary, ladder: list[Search]) -> None:
        judge, device = self._judge, self._x.device
        for number, stage in enumerate(ladder):
            for rows in self._batches(self.robust):
                x, y, positions = self._x[rows], self._y[rows], self._positions[rows.cpu()]
                # A procedure may stop just past the boundary, where 16 bits cannot tell the sides.
                rough = isinstance(stage, Job)
                with state.autocast(judge.precision, device) if rough else state.exact(device):
                    (found,) = search(
                        judge.classifier,
                        x,
                        [stage],
                        judge.seed + number,
                        y,
                        positions=positions,
                        clean=self._clean[rows],
                    )
                self._settle(rows, found, attack)
                if isinstance(stage, Job) and stage.widen == _WIDEN:
                    self.misled += int((~self.robust[rows]).sum())
        self.blind &= self.robust
        for threat in attack.threats if isinstance(attack, Configured) else [attack]:
            for rows in self._batches(self.blind & self.robust):
                x, y, positions = self._x[rows], self._y[rows], self._positions[rows.cpu()]
                with state.exact(device):
                    found = blind_search(judge.classifier, x, y, threat, judge.seed, positions)
                self._settle(rows, found, attack)
