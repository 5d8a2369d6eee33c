"""Watches a run's weights: keeps the best and the last sound ones, and notices a collapse."""

import copy
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrobust.attacks.configured import Adversary, Configured
from fastrobust.attacks.pgd import PGD
from fastrobust.checks import check_choice, check_count
from fastrobust.data.sources import Source
from fastrobust.engine import state
from fastrobust.engine.inputs import hard
from fastrobust.evaluation.judge import Judge, logits_of
from fastrobust.evaluation.report import Report
from fastrobust.evaluation.request import Attacks, check_fit, is_bounded, name_attacks
from fastrobust.evaluation.sitting import Options, measure
from fastrobust.objectives.base import Objective
from fastrobust.objectives.domains import REx, distinct
from fastrobust.team import Team
from fastrobust.threats import ReColor, StAdv, Threat
from fastrobust.training.average import Average
from fastrobust.training.callbacks import Loss, Run, variation_terms
from fastrobust.training.feed import Feed

_VALIDATION_STEPS = 20  # The paper's.
_WITNESSES = 128


def _whole(threat: Threat) -> Threat:
    """As in `evaluate`, no penalty. It would favour the epochs whose logits are smallest."""
    return replace(threat, tau=0) if isinstance(threat, StAdv | ReColor) else threat


def validation_attacks(objective: Loss) -> dict[str, Adversary]:
    """PGD in each threat that the objective trains against. An unbounded attack stays as it is."""
    terms = objective.terms if isinstance(objective, Objective) else []
    attacks: dict[str, Configured] = {}
    for attack in (attack for _, term in terms for attack in term.attacks):
        bounded: list[Configured] = [
            PGD(_whole(threat), steps=_VALIDATION_STEPS) for threat in attack.threats
        ]
        attacks |= {repr(each): each for each in bounded or [attack]}
    return dict(zip(distinct(a.label for a in attacks.values()), attacks.values(), strict=True))


class Watch(NamedTuple):
    """The keywords of `train` that say what to validate, and which weights to keep."""

    threats: Attacks | None
    unseen: Attacks | None
    unseen_every: int
    keep: str
    average: float | None


class Keeper:
    def __init__(
        self, run: Run, feed: Feed, watch: Watch, precision: str, seed: int, team: Team
    ) -> None:
        threats = watch.threats
        for name, given in (("validation_threats", threats), ("unseen", watch.unseen)):
            if given is not None and feed.held_out is None:
                raise ValueError(f"{name} needs data to attack. Pass validation= too.")
        check_choice("keep", watch.keep, ("best", "last"))
        self._run, self._feed, self._keep, self._team = run, feed, watch.keep, team
        self._classifier = feed.source.classifier
        self._precision, self._seed = precision, seed
        self._unseen = {} if watch.unseen is None else name_attacks(watch.unseen)
        self._unseen_every = check_count("unseen_every", watch.unseen_every)
        self.average = Average(self._classifier.module, watch.average)
        self.attacks = (
            validation_attacks(run.objective) if threats is None else name_attacks(threats)
        )
        # Few samples withstand an unbounded attack, so it counts only if it was named or is alone.
        bounded = [name for name, attack in self.attacks.items() if is_bounded(attack)]
        self._decisive = bounded if bounded and threats is None else list(self.attacks)
        if taken := {"clean", "robust"} & set(self.attacks):
            raise ValueError(f"The history has its own validation_{min(taken)}. Use another name.")
        if feed.held_out is not None:
            for attacks in (self.attacks, self._unseen):
                check_fit(attacks, feed.held_out)
        self._sound = self._snapshot()
        self._best: tuple[float, dict[str, Any], int] | None = None
        self._witnesses: tuple[Tensor, Tensor] | None = None
        self._warned = False

    def _snapshot(self) -> dict[str, Any]:
        return copy.deepcopy(self._classifier.module.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best,
            "sound": self._sound if self._run.epoch > len(self._run.history) else None,
            "witnesses": self._witnesses,
            "average": self.average.values,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """After the model's own."""
        self._best, self._sound = saved["best"], saved["sound"] or self._snapshot()
        if saved["witnesses"]:
            x, y = (t.to(self._classifier.device) for t in saved["witnesses"])
            self._witnesses = x, y
        for value, stored in zip(self.average.values, saved["average"], strict=True):
            value.copy_(stored)

    def sound(self) -> bool:
        tensors = [t for t in self._classifier.module.parameters() if t.requires_grad]
        return bool(torch.stack([t.isfinite().all() for t in tensors]).all())

    def observe(self, x: Tensor, y: Tensor) -> None:
        """Gather the first training images, on which to test for a collapse."""
        if self._witnesses is None:
            self._witnesses = x[:0], hard(y)[:0]
        if len(self._witnesses[0]) < _WITNESSES and x.shape[1:] == self._witnesses[0].shape[1:]:
            self._witnesses = (
                torch.cat([self._witnesses[0], x]),
                torch.cat([self._witnesses[1], hard(y)]),
            )

    def check_finite(self, finite: bool) -> None:
        if not finite:
            self._classifier.module.load_state_dict(self._sound)
            done = len(self._run.history)
            when = f"the end of epoch {done}" if done else "before training"
            raise FloatingPointError(
                f"The loss or the weights became NaN or infinite in epoch {done + 1}. The model "
                f"has its weights from {when} again. Lower lr, or the weight of the penalty."
            )

    def _collapsed(self) -> bool:
        assert self._witnesses
        x, y = self._witnesses
        model = self._classifier.module
        with state.mode(model, training=False), state.buffers_restored(model):
            answers = logits_of(self._classifier, x).argmax(1)
        return len(answers.unique()) == 1 and len(y.unique()) > 1

    def _measure(self, source: Source, attacks: dict[str, Adversary]) -> Report:
        judge = Judge(source, self._feed.batch_size, self._precision, self._seed, self._team)
        report = measure(judge, attacks, Options())
        if report.warnings and not self._warned:
            warnings.warn(f"In validation: {' '.join(report.warnings)}", stacklevel=2)
            self._warned = True
        return report

    def _track(self, source: Source) -> dict[str, float]:
        epoch = self._run.epoch
        if not self._unseen or (epoch % self._unseen_every and epoch < self._run.epochs):
            return {}
        return {f"unseen_{k}": v for k, v in self._measure(source, self._unseen).accuracy.items()}

    def _validate(self, source: Source) -> dict[str, float]:
        report = self._measure(source, self.attacks)
        shares = {"clean": report.clean} | (report.accuracy if len(self.attacks) > 1 else {})
        shares |= {"robust": report.union_of(*self._decisive)} if self.attacks else {}
        return {f"validation_{name}": share for name, share in shares.items()}

    def end_epoch(self, record: dict[str, Any]) -> None:
        self.check_finite(self.sound())
        self._sound = self._snapshot()
        with self.average.applied():
            self._assess(record, self._snapshot() if self.average.values else self._sound)

    def _assess(self, record: dict[str, Any], weights: dict[str, Any]) -> None:
        record |= {"collapsed": self._collapsed(), "kept": False}
        if self._feed.held_out is None:
            return
        record |= self._validate(self._feed.held_out) | self._track(self._feed.held_out)
        score = record.get("validation_robust", record["validation_clean"])
        eligible = self._keep == "best" and self._run.step >= self._run.keep_from
        if eligible and (self._best is None or score >= self._best[0]):
            self._best = score, weights, self._run.epoch

    def finish(self) -> None:
        """Leave the model with the weights to keep, and mark their epoch's record."""
        record = self._run.history[-1]
        self.average.apply()
        if self._best:
            weights, record = self._best[1], self._run.history[self._best[2] - 1]
            self._classifier.module.load_state_dict(weights)
        record["kept"] = True
        if record["collapsed"]:
            objective = self._run.objective
            terms = objective.terms if isinstance(objective, Objective) else []
            penalty = "lower lam or lengthen its warm-up, " * bool(variation_terms(objective))
            penalty += "lower beta or start it later, " * any(isinstance(t, REx) for _, t in terms)
            warnings.warn(
                "The model has collapsed: it gives one class for every image, so its accuracy "
                f"under attack is only that class's share. Try to {penalty}lower lr, start "
                "from a smaller radius, or train for longer.",
                stacklevel=4,
            )
