"""The fast suite: a few steps for every sample, and the budget for those that nearly fall.

A sample's *progress* against a rival class is the share of the label's lead that a search has
removed, so 1 is the boundary. It does not depend on the logits' scale.
"""

from dataclasses import replace
from typing import Any, NamedTuple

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
from fastrobust.threats import JPEG, L1, L2, LPIPS, Linf, Threat, Wasserstein
from fastrobust.threats.base import span
from fastrobust.threats.lp import Lp, is_fused

_RIVAL = Misclassify("margin", rival=GIVEN)
FALLEN_SHARE = 0.002  # AutoAttack's threshold: if more fall only without ascent, gradients mislead.
_PROBES, _MANY = 12, 0.05
_MISLED, _TIED = 2.0, 0.02  # The factor and the sum by which a probe's progress must be ahead.
_RANKED_CLASSES, _RANKING_PRODUCTS = 50, 10**9  # At least so many, and more for a cheap model.


class _Budget(NamedTuple):
    """Steps for each stage, and the progress that earns the next.

    Each threshold leaves room for the most that longer runs gained on three CIFAR-10 ResNets.
    """

    screening: int
    worth: float
    pursuit: int
    nears: tuple[float, ...]
    finish: int


_SMOOTH = _Budget(3, 0.63, 30, (0.87,), 60)
_RUGGED = _Budget(10, 0.5, 50, (0.8, 0.9, 0.9), 100)
_SLOW = _Budget(10, 0.4, 50, (0.5, 0.75, 0.85), 200)


def _budget(threat: Threat) -> _Budget:
    """Longer searches go on gaining in l1, and still more where a budget is shared unevenly."""
    if isinstance(threat, LPIPS | Wasserstein) or (
        isinstance(threat, JPEG) and threat.norm == "l1"
    ):
        return _SLOW
    return _SMOOTH if type(threat) in (Linf, L2) else _RUGGED


class _Suite:
    def __init__(self, trial: Trial, threat: Threat) -> None:
        self.trial, self.threat = trial, threat
        self.rivals, self.gaps = trial.clean.rivals.clone(), trial.clean.gaps.clone()
        self.progress = torch.zeros_like(self.gaps)
        self.budget = _budget(threat)

    @property
    def best(self) -> Tensor:
        return self.progress.amax(1)

    def ascent(self, goal: Misclassify, steps: int, random_start: bool = True) -> Job:
        threat = self.threat
        if is_fused(threat) and steps >= 30:
            return Adaptive(goal, threat, steps, random_start=random_start, keep="best")
        own: dict[str, Any] = {}
        if not isinstance(threat, L1) and type(threat) is not LPIPS:  # Their steps shrink already.
            rule = getattr(threat, "suite_rule", "step")
            own = {"step_size": 2 * span(threat), "schedule": "cosine", "rule": rule}
        job = PGD(threat, steps=steps, random_start=random_start, **own).job(goal)
        # A penalty would keep the search from part of the set, and more so for small logits.
        return replace(job, penalized=False)

    def place(self, place: int) -> Tensor:
        return torch.full_like(self.rivals[:, :1], place)

    @property
    def ranked(self) -> Tensor:
        """The places of each sample's rivals, the one with the most progress first."""
        return self.progress.argsort(dim=1, descending=True, stable=True)

    def aim(self, name: str, job: Job, places: Tensor, chosen: Tensor, exact: bool = False) -> None:
        """Run a job against the rivals in the chosen places, all as one batch."""
        score = self.trial.run(name, job, chosen, self.rivals.gather(1, places), exact)
        progress = (1 + score / self.gaps.gather(1, places)).nan_to_num(0, 0, 0)
        self.progress.scatter_reduce_(1, places, progress, "amax")

    def rank_rivals(self) -> None:
        """Among many classes, the likeliest are not always the nearest."""
        trial, facts = self.trial, self.trial.clean.facts
        count = min(facts.output[0] - 1, max(_RANKED_CLASSES, _RANKING_PRODUCTS // facts.products))
        if count <= RIVALS:
            return
        code = self.threat.code if isinstance(self.threat, Lp) else L2.code

        def rank(x: Tensor, y: Tensor) -> list[Tensor]:
            with (
                state.autocast(trial.judge.precision, x.device),
                searching(trial.judge.classifier, x, (), count, trial.judge.seed) as network,
            ):
                return [t[:, :RIVALS] for t in nearest_rivals(network, x, y, code, count)]

        for rows, found in trial.study("ranking of classes", rank):
            self.rivals[rows], self.gaps[rows] = found

    def screen(self) -> None:
        self.trial.run("cross-entropy", self.ascent(Misclassify("ce"), 10))
        self.rank_rivals()
        job = self.ascent(_RIVAL, self.budget.screening, random_start=not is_fused(self.threat))
        self.aim("screening", job, self.ranked, torch.ones_like(self.rivals, dtype=torch.bool))

    def pursue(self) -> None:
        places = self.ranked
        chosen = self.progress.gather(1, places) >= self.budget.worth
        chosen[:, 0] = True
        self.aim("pursuit", self.ascent(_RIVAL, self.budget.pursuit), places, chosen)
        self.finish("near the boundary", self.budget.nears, self.trial.standing)

    def finish(self, name: str, nears: tuple[float, ...], among: Tensor) -> None:
        """Long runs in float32. Each of `nears` is the progress that earns one more restart."""
        steps = self.budget.finish
        near, places = self.gaps.new_tensor(nears), self.ranked[:, :2]
        chosen = among[:, None, None] & (self.progress.gather(1, places)[:, :, None] >= near)
        places = places.repeat_interleave(len(nears), 1)
        self.aim(name, self.ascent(_RIVAL, steps), places, chosen.flatten(1), exact=True)
        chosen = among[:, None] & (self.best[:, None] >= (1 + near) / 2)
        self.trial.run(name, self.ascent(Misclassify("ce"), steps), chosen, exact=True)

    def blind(self, name: str, queries: int, chosen: Tensor) -> Tensor:
        """Search without gradients. Return the progress against the clean image's nearest rival."""
        score = self.trial.run(name, Blind(self.threat, queries), chosen, exact=True)
        return (1 + score / self.gaps.amin(1)).nan_to_num(0, 0, 0)

    def nearest(self, name: str, steps: int, place: Tensor, chosen: Tensor) -> Tensor:
        """Search for the least norm. Return the radius over the distance found."""
        steps *= 1 + isinstance(
            self.threat, L1
        )  # In l1 it needs about twice as long to reach the boundary.
        job = Nearest(_RIVAL, self.threat, steps, random_start=False, keep="best")
        target = self.rivals.gather(1, place)[:, 0]
        return self.trial.run(name, job, chosen, target, exact=True).clamp(min=0)

    def _reassess(self, chosen: Tensor) -> None:
        """Before a probe in float32 is held against an ascent in 16 bits, repeat that ascent."""
        if self.trial.judge.precision != "fp32":
            self.aim(
                "pursuit", self.ascent(_RIVAL, 30), self.ranked[:, :1], chosen[:, None], exact=True
            )

    def _probe_least_norm(self) -> tuple[Tensor, str]:
        """The samples that are far nearer to a boundary than their ascents say; a sign, if many."""
        trial, probed = self.trial, self.trial.standing & self.trial.moved
        nearness = self.nearest("probe of least norm", 20, self.ranked[:, :1], probed)
        fell = probed & ~trial.standing
        self._reassess(nearness > _MISLED * self.best + _TIED)
        misled = fell | (probed & (nearness > _MISLED * self.best + _TIED))
        count, total = int(misled.sum()), int(probed.sum())
        if count < max(_MANY * total, 2) and fell.sum() <= FALLEN_SHARE * len(fell):
            return misled, ""
        return misled, f"on {count} of {total} images, a search of least norm beat every ascent"

    def _probe_blind(self) -> tuple[Tensor, str]:
        """The same for a search without gradients, on survivors spread over the data set."""
        able = self.trial.standing & self.trial.moved
        total = max(int(able.sum()), 1)
        turns = able.cumsum(0) * min(max(_PROBES, total // 50), total) // total
        probed = able & (turns.diff(prepend=turns[:1] * 0) > 0)
        self._reassess(probed)
        misled = probed & (self.blind("probe without gradients", 100, probed) > self.best + _TIED)
        count, total = int(misled.sum()), int(probed.sum())
        sign = f"on {count} of {total} probed images, a search without gradients beat every ascent"
        return misled, sign * (count >= max(_MANY * total, 1))

    def probe(self) -> tuple[Tensor, list[str]]:
        """The samples whose gradients are in doubt, and the signs of it that deserve a warning."""
        trial, everyone = self.trial, torch.ones_like(self.trial.moved)
        if trial.clean.probabilities:
            return everyone, ["the model returns probabilities"]
        doubted = trial.standing & ~trial.moved
        signs = [f"{int(doubted.sum())} images never had a usable gradient"] * bool(doubted.any())
        probes = [self._probe_least_norm] * is_fused(self.threat) + [self._probe_blind]
        for probe in () if trial.clean.facts.random else probes:  # Noise would mislead the probes.
            misled, sign = probe()
            if sign:
                return everyone, [*signs, sign]
            doubted |= misled
        return doubted, signs

    def escalate(self, doubted: Tensor) -> None:
        trial, sloped = self.trial, doubted & self.trial.moved
        if is_fused(self.threat):
            places = map(self.place, range(self.rivals.shape[1]))
            nearness = torch.stack([self.nearest("least norm", 40, p, sloped) for p in places])
            for near, place in zip(*nearness.topk(min(2, len(nearness)), 0), strict=True):
                self.nearest("least norm", 100, place[:, None], near >= 0.85)
            wide = self.ascent(Misclassify("margin"), 10)
            size = wide.step_size and self.threat.eps
            trial.run("wide start", replace(wide, steps=100, step_size=size, widen=6.0), sloped)
        self.finish("restarts", (0.4, 0.5), sloped)
        reached = self.best
        for queries, near in ((300, -torch.inf), (1500, 0.4), (5000, 0.8)):
            chosen = doubted & ((reached >= near) | ~trial.moved)
            reached = reached.maximum(self.blind("without gradients", queries, chosen))


def run_fast(trial: Trial, threat: Threat) -> None:
    suite = _Suite(trial, threat)
    suite.screen()
    suite.pursue()
    doubted, signs = suite.probe()
    before = trial.standing
    if (doubted & before).any():
        suite.escalate(doubted)
    more = int((before & ~trial.standing).sum())
    if not signs and more > FALLEN_SHARE * len(before):
        signs = [f"{int((doubted & before).sum())} images misled the ascents"]
    if signs:
        trial.column.notes.append("escalated")
        trial.column.warnings.append(
            f"{' and '.join(signs)}. That is a sign of masked gradients, so the suite escalated, "
            f"and broke {more} more. This accuracy may still be too high."
        )
