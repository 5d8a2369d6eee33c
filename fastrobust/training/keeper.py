"""Watches a run's weights: keeps the best and the last sound ones, and notices a collapse."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor

from fastrobust.attacks.pgd import PGD
from fastrobust.data.sources import Source
from fastrobust.engine import state
from fastrobust.engine.inputs import hard
from fastrobust.evaluation.evaluate import Attack, measure, name_attacks
from fastrobust.evaluation.verdicts import Judge
from fastrobust.objectives.base import Objective
from fastrobust.training.callbacks import Loss, Run, variation_terms
from fastrobust.training.feed import Feed

_VALIDATION_STEPS = 20  # The paper's.
_WITNESSES = 128


def validation_attacks(objective: Loss) -> dict[str, Attack]:
    """PGD in each threat that the objective trains against."""
    terms = objective.terms if isinstance(objective, Objective) else []
    threats = {repr(term.job.threat): term.job.threat for _, term in terms}
    return name_attacks([PGD(threat, steps=_VALIDATION_STEPS) for threat in threats.values()])


class Keeper:
    def __init__(self, run: Run, feed: Feed, keep: str, precision: str, seed: int) -> None:
        self._run, self._feed, self._keep = run, feed, keep
        self._classifier = feed.source.classifier
        self._judge = Judge(self._classifier, feed.batch_size, precision, seed)
        self._attacks = validation_attacks(run.objective)
        self._sound = self._snapshot()
        self._best: tuple[float, dict[str, Any], dict[str, Any]] | None = None
        self._witnesses: tuple[Tensor, Tensor] | None = None
        self._warned = False

    def _snapshot(self) -> dict[str, Any]:
        return copy.deepcopy(self._classifier.module.state_dict())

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
            answers = self._judge.logits(x).argmax(1)
        return len(answers.unique()) == 1 and len(y.unique()) > 1

    def _validate(self, source: Source) -> dict[str, float]:
        judge = self._judge
        report = measure(source, self._attacks, judge.batch_size, judge.precision, judge.seed)
        if report.warnings and not self._warned:
            warnings.warn(f"In validation: {' '.join(report.warnings)}", stacklevel=2)
            self._warned = True
        robust = {"validation_robust": report.union} if self._attacks else {}
        return {"validation_clean": report.clean, **robust}

    def end_epoch(self, record: dict[str, Any]) -> None:
        weights = self._snapshot()
        tensors = [t for t in self._classifier.module.parameters() if t.requires_grad]
        self.check_finite(bool(torch.stack([t.isfinite().all() for t in tensors]).all()))
        self._sound = weights
        record |= {"collapsed": self._collapsed(), "kept": False}
        if self._feed.held_out is None:
            return
        record |= self._validate(self._feed.held_out)
        score = record.get("validation_robust", record["validation_clean"])
        eligible = self._keep == "best" and self._run.step >= self._run.keep_from
        if eligible and (self._best is None or score >= self._best[0]):
            self._best = score, weights, record

    def finish(self) -> None:
        """Leave the model with the weights to keep, and mark their epoch's record."""
        record = self._run.history[-1]
        if self._best:
            _, weights, record = self._best
            self._classifier.module.load_state_dict(weights)
        record["kept"] = True
        if record["collapsed"]:
            penalty = "lower lam or lengthen its warm-up, " * bool(
                variation_terms(self._run.objective)
            )
            warnings.warn(
                "The model has collapsed: it gives one class for every image, so its accuracy "
                f"under attack is only that class's share. Try to {penalty}lower lr, start "
                "from a smaller radius, or train for longer.",
                stacklevel=4,
            )
