"""The state of a training run, and the hooks that may read and steer it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fastrobust.checks import check_amount
from fastrobust.evaluation.request import placeless
from fastrobust.objectives.base import Objective, Term
from fastrobust.objectives.variation import Variation

Loss = Objective | Callable[[nn.Module, Tensor, Tensor], Tensor]


@dataclass
class Run:
    """What a callback sees.

    Attributes:
        objective: What the next update minimises. A callback may replace it.
        extra_epoch: Trains once over the data on another objective, outside the count and the
            schedule of the run.
        epoch: The one under way, from 1.
        step: The number of updates made so far.
        keep_from: Weights from before this many updates are never kept as the best.
        out: The run's folder, if it has one.
        rank: This process's number, from 0. Callbacks run in every process.
    """

    model: nn.Module
    objective: Loss
    optimizer: Optimizer
    epochs: int
    steps_per_epoch: int
    extra_epoch: Callable[[Loss], None]
    out: Path | None = None
    rank: int = 0
    epoch: int = 0
    step: int = 0
    keep_from: float = 0
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch


class Callback:
    """Override any of these. `on_end` also runs after an error."""

    def describe(self, run: Run) -> dict[str, str]:
        """Lines for the settings printed at the start. A run resumes only if they match."""
        return {}

    def on_start(self, run: Run) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep of this callback: tensors and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After `on_start`, when a run resumes."""

    def on_resume(self, run: Run) -> None:
        """Redo what earlier hooks did to the run, such as replacing its objective.

        If the run stopped within `run.epoch`, that epoch's `before_epoch` does not come again.
        """

    def before_epoch(self, run: Run) -> None: ...

    def before_step(self, run: Run) -> None: ...

    def after_updates(self, run: Run) -> None:
        """At the end of an epoch, before its weights are validated."""

    def after_epoch(self, run: Run, record: dict[str, Any]) -> None:
        """`record` is the epoch's entry in the history, and may be added to."""

    def on_end(self, run: Run) -> None: ...


def variation_terms(objective: Loss) -> list[Term]:
    terms = objective.terms if isinstance(objective, Objective) else []
    return [term for weight, term in terms if weight and isinstance(term, Variation)]


class Warmup(Callback):
    """Keeps the variation off for `epochs` epochs, then raises it to its weight over as many again.

    A constant model has no variation at all, and from a cold start that is the easiest way down.
    It counts from when the term enters the objective, such as after clean pretraining.

    Args:
        epochs: May be a fraction; 0 means no warm-up. By default a tenth of the run, and at least
            one epoch or a third of the run, whichever is less.
    """

    def __init__(self, epochs: float | None = None) -> None:
        self.epochs = None if epochs is None else check_amount("warmup", epochs)

    def length(self, epochs: float) -> float:
        """In epochs, for a term that is trained for this many."""
        default = max(epochs / 10, min(epochs / 3, 1))
        return default if self.epochs is None else min(self.epochs, epochs / 2)

    def describe(self, run: Run) -> dict[str, str]:
        length = self.length(run.epochs) if variation_terms(run.objective) else 0
        text = f"variation off for {length:.3g} epochs, then rising for as many"
        return {"warm-up": text} if length else {}

    def on_start(self, run: Run) -> None:
        if 2 * (self.epochs or 0) > run.epochs:
            raise ValueError(
                f"A warm-up of {self.epochs:g} epochs, and a rise as long, leaves none of the "
                f"{run.epochs} with the variation whole. Shorten it, or leave it out."
            )
        self._terms: dict[Term, tuple[float, int]] = {}  # Each one's strength and first step.
        self._stored: list[tuple[str, float, int]] = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "terms": self._stored + [(placeless(repr(t)), *own) for t, own in self._terms.items()]
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored = list(state["terms"])

    def _enter(self, term: Term, step: int) -> tuple[float, int]:
        for stored in self._stored:
            if stored[0] == placeless(repr(term)):
                self._stored.remove(stored)
                return stored[1:]
        return term.strength, step

    def before_step(self, run: Run) -> None:
        for term in variation_terms(run.objective):
            if term not in self._terms:
                self._terms[term] = self._enter(term, run.step)
            strength, first = self._terms[term]
            length = self.length((run.steps - first) / run.steps_per_epoch) * run.steps_per_epoch
            ramp = min(max((run.step - first + 1) / length - 1, 0), 1) if length else 1
            term.strength = strength * ramp
            # Earlier weights often do better on the source threat, but they are not AT-VR's.
            run.keep_from = max(run.keep_from, first + 2 * length + 1)

    def on_end(self, run: Run) -> None:
        for term in variation_terms(run.objective):  # A resumed run may have had no step left.
            self._terms.setdefault(term, self._enter(term, run.step))
        for term, (strength, _) in self._terms.items():
            term.strength = strength
