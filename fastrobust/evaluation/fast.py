"""The fast suite: a few steps for every sample, and the budget for those that nearly fall.

A sample's *progress* against a rival class is the share of the label's lead that a search has
removed, so 1 is the boundary. It does not depend on the logits' scale.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fastrobust.attacks.adaptive import Adaptive
from fastrobust.attacks.blind import Blind
from fastrobust.attacks.boundary import Nearest
from fastrobust.attacks.goals import GIVEN, Misclassify
from fastrobust.attacks.job import Job
from fastrobust.attacks.linear import nearest_rivals
from fastrobust.attacks.pgd import PGD
from fastrobust.engine import state
from fastrobust.engine.network import searching
from fastrobust.evaluation.judge import RIVALS
from fastrobust.evaluation.trial import Trial
from fastrobust.threats import L1, Threat
from fastrobust.threats.lp import Lp, is_fused

_RIVAL = Misclassify("margin", rival=GIVEN)
_PROBES = 16
_MISLED, _TIED = 0.3, 0.02  # How far each probe must pass the ascents, in progress, to be a sign.
_RANKED_CLASSES, _RANKING_PRODUCTS = 50, 10**9  # At least so many, and more for a cheap model.


class _Suite:
    def __init__(self, trial: Trial, threat: Threat) -> None:
        self.trial, self.threat = trial, threat
        self.rivals, self.gaps = trial.clean.rivals.clone(), trial.clean.gaps.clone()
        self.progress = torch.zeros_like(self.gaps)
        # Longer searches go on gaining in l1, and nothing is known of a user's threat.
        self.rugged = isinstance(threat, L1) or not is_fused(threat)

    @property
    def best(self) -> Tensor:
        return self.progress.amax(1)

    def ascent(self, goal: Misclassify, steps: int, random_start: bool = True) -> Job:
        threat = self.threat
        if is_fused(threat) and steps >= 30:
            return Adaptive(goal, threat, steps, random_start=random_start, keep="best")
        if isinstance(threat, L1):  # Its default steps shrink already.
            return PGD(threat, steps=steps, random_start=random_start).job(goal)
        return Job(goal, threat, steps, 2 * threat.eps, "cosine", random_start, keep="best")

    def place(self, place: int) -> Tensor:
        return torch.full_like(self.rivals[:, :1], place)

    def ranked(self, rank: int) -> Tensor:
        """For each sample, the place of its rival of this rank in progress, (N, 1)."""
        return self.progress.argsort(dim=1, descending=True, stable=True)[:, rank, None]

    def aim(
        self, name: str, job: Job, place: Tensor, chosen: Tensor | None, exact: bool = False
    ) -> Tensor:
        """Run a job against one rival of each sample. Return the progress that it made."""
        score = self.trial.run(name, job, chosen, self.rivals.gather(1, place)[:, 0], exact)
        score = (1 + score / self.gaps.gather(1, place)[:, 0]).nan_to_num(0, 0, 0)
        self.progress.scatter_reduce_(1, place, score[:, None], "amax")
        return score

    def rank_rivals(self) -> None:
        """Among many classes, the likeliest are not always the nearest."""
        trial, facts = self.trial, self.trial.clean.facts
        count = min(facts.output[0] - 1, max(_RANKED_CLASSES, _RANKING_PRODUCTS // facts.products))
        if count <= RIVALS or not is_fused(self.threat):
            return
        assert isinstance(self.threat, Lp)
        with trial.spending("ranking of classes"):
            for rows, x, y in trial.batches(trial.standing):
                with (
                    state.autocast(trial.judge.precision, x.device),
                    searching(trial.judge.classifier, x, (), count, trial.judge.seed) as network,
                ):
                    found = nearest_rivals(network, x, y, self.threat.code, count)
                self.rivals[rows], self.gaps[rows] = (t[:, :RIVALS].cpu() for t in found)

    def screen(self) -> None:
        self.trial.run("cross-entropy", self.ascent(Misclassify("ce"), 10))
        self.rank_rivals()
        job = self.ascent(_RIVAL, 10 if self.rugged else 3, random_start=not is_fused(self.threat))
        for place in range(self.rivals.shape[1]):
            self.aim("screening", job, self.place(place), None)

    def pursue(self) -> None:
        # Each threshold leaves room for the most that longer runs gained on three CIFAR-10 ResNets.
        steps, worth, near = (50, 0.5, 0.8) if self.rugged else (30, 0.63, 0.87)
        screened, order = (
            self.progress.clone(),
            [self.ranked(n) for n in range(self.rivals.shape[1])],
        )
        for rank, place in enumerate(order):
            chosen = screened.gather(1, place)[:, 0] >= worth if rank else None
            self.aim("pursuit", self.ascent(_RIVAL, steps), place, chosen)
        self.finish("near the boundary", near, 3 if self.rugged else 1)

    def finish(self, name: str, near: float, restarts: int) -> None:
        """Long runs in float32, for the samples with at least this progress."""
        for _ in range(restarts):
            for rank in range(min(2, self.rivals.shape[1])):
                place = self.ranked(rank)
                chosen = self.progress.gather(1, place)[:, 0] >= near
                self.aim(name, self.ascent(_RIVAL, 100), place, chosen, exact=True)
            self.trial.run(name, self.ascent(Misclassify("ce"), 100), self.best >= near, exact=True)

    def blind(self, name: str, queries: int, chosen: Tensor) -> Tensor:
        """Search without gradients. Return the progress against the clean image's nearest rival."""
        score = self.trial.run(name, Blind(self.threat, queries), chosen, exact=True)
        return (1 + score / self.gaps.amin(1)).nan_to_num(0, 0, 0)

    def nearest(self, name: str, steps: int, place: Tensor, chosen: Tensor) -> Tensor:
        """Search for the least norm. Return the radius over the distance found."""
        steps *= 1 + self.rugged  # In l1 it needs about twice as long to reach the boundary.
        job = Nearest(_RIVAL, self.threat, steps, random_start=False, keep="best")
        target = self.rivals.gather(1, place)[:, 0]
        return self.trial.run(name, job, chosen, target, exact=True).clamp(min=0)

    def probe(self) -> list[str]:
        """Look for signs that the gradients mislead."""
        trial, signs = self.trial, []
        if trial.clean.probabilities:
            signs.append("the model returns probabilities")
        if dead := int((trial.standing & ~trial.moved).sum()):
            signs.append(f"{dead} images never had a usable gradient")
        if signs or trial.clean.facts.random:
            return signs
        probes = trial.standing & (trial.standing.cumsum(0) <= _PROBES)

        def seen(beaten: Tensor, least: int, search: str) -> list[str]:
            count, fell = int((probes & beaten).sum()), int((probes & ~trial.standing).sum())
            sign = f"on {max(count, fell)} of {int(probes.sum())} probed images, a search {search}"
            return [f"{sign} did better than every ascent"] if fell or count >= least else []

        if is_fused(self.threat):
            nearness = self.nearest("probe of least norm", 30, self.place(0), probes)
            if signs := seen(nearness > self.best + _MISLED, 2, "of least norm"):
                return signs
        reached = self.blind("probe without gradients", 200, probes)
        return seen(reached > self.best + _TIED, 1, "without gradients")

    def escalate(self) -> None:
        trial = self.trial
        if is_fused(self.threat):
            places = map(self.place, range(self.rivals.shape[1]))
            nearness = torch.stack(
                [self.nearest("least norm", 40, p, trial.moved) for p in places], 1
            )
            for near, place in zip(
                *(t.T for t in nearness.topk(min(2, nearness.shape[1]))), strict=True
            ):
                self.nearest("least norm", 100, place[:, None], near >= 0.85)
            wide = self.ascent(Misclassify("margin"), 10)
            size = wide.step_size and self.threat.eps
            trial.run(
                "wide start", replace(wide, steps=100, step_size=size, widen=6.0), trial.moved
            )
        self.finish("restarts", 0.5, 2)
        reached = self.best
        for queries, near in ((300, -torch.inf), (1500, 0.4), (5000, 0.8)):
            chosen = (reached >= near) | ~trial.moved
            reached = reached.maximum(self.blind("without gradients", queries, chosen))


def run_fast(trial: Trial, threat: Threat) -> None:
    suite = _Suite(trial, threat)
    suite.screen()
    suite.pursue()
    if signs := suite.probe():
        before = int(trial.standing.sum())
        suite.escalate()
        trial.column.notes.append("escalated")
        trial.column.warnings.append(
            f"{' and '.join(signs)}. That is a sign of masked gradients, so the suite escalated, "
            f"and broke {before - int(trial.standing.sum())} more. This accuracy may still be too "
            "high."
        )
