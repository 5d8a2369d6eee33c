"""An objective is a weighted sum of terms, whose searches all run as one batch."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.attacks.driver import search
from fastrobust.attacks.job import Job, inner_layers
from fastrobust.checks import check_amount, check_choice
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.inputs import Batch, hard
from fastrobust.engine.network import preferred_layout
from fastrobust.engine.state import resolve_seed
from fastrobust.engine.survey import survey
from fastrobust.engine.taps import Layer

# One loss pass, in the model's own mode: from images to a layer's values, in at least float32.
Read = Callable[[Tensor, Layer], Tensor]


class Objective:
    """A loss to call as ``objective(model, x, y)``. Objectives add, and scale by a number.

    Attributes:
        terms: Each term with its weight.
        measured: The values behind `metrics`, still on the device.
    """

    def __init__(self, terms: Sequence[tuple[float, "Term"]]) -> None:
        self._terms = list(terms)
        self.measured: dict[str, Tensor] = {}

    @property
    def terms(self) -> list[tuple[float, "Term"]]:
        return self._terms

    @property
    def metrics(self) -> dict[str, float]:
        """The last call's loss and each term's own figures, before weighting."""
        return {name: value.item() for name, value in self.measured.items()}

    def __add__(self, other: "Objective") -> "Objective":
        return (
            Objective(self.terms + other.terms) if isinstance(other, Objective) else NotImplemented
        )

    def __radd__(self, other: int) -> "Objective":
        return self if other == 0 else NotImplemented  # For sum().

    def __mul__(self, factor: float) -> "Objective":
        factor = check_amount("An objective's weight", factor)
        return Objective([(factor * weight, term) for weight, term in self.terms])

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return " + ".join(repr(t) if w == 1 else f"{w:g} * {t!r}" for w, t in self.terms)

    def state_dict(self) -> dict[str, Any]:
        return {"strengths": [term.strength for _, term in self.terms]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["strengths"]) != len(self.terms):
            raise ValueError(
                f"This state is for {len(state['strengths'])} terms, not for {self!r}."
            )
        for (_, term), strength in zip(self.terms, state["strengths"], strict=True):
            term.strength = strength

    def __call__(self, model: nn.Module, x: Any, y: Any, *, seed: int | None = None) -> Tensor:
        """Search, then return the loss, which is differentiable in the model's weights."""
        batch = Batch.of(model, x)
        return self.loss(batch.classifier, batch.pixels, batch.labels(y), resolve_seed(seed))

    def loss(self, classifier: Classifier, x: Tensor, y: Tensor, seed: int) -> Tensor:
        """The same, on pixels and labels that are already checked. It never waits for a GPU."""
        # Every term's layer, so that a wrong name fails now and not when a warm-up ends.
        survey(classifier, x, inner_layers([term.job for _, term in self.terms]))
        layout = preferred_layout(classifier, x)

        def read(images: Tensor, layer: Layer) -> Tensor:
            values = classifier.read(images.to(memory_format=layout), layer)
            return values.to(torch.promote_types(values.dtype, torch.float32))

        # A term that is switched off costs no search, and no pass that would move BatchNorm.
        weighted = [(weight * term.strength, term) for weight, term in self.terms]
        active = [(weight, term) for weight, term in weighted if weight] or weighted
        total: list[Tensor] = []
        measured: dict[str, Tensor] = {}
        for train_mode, group in itertools.groupby(
            active, lambda pair: pair[1].search_mode == "train"
        ):
            pairs = list(group)
            jobs = [term.job for _, term in pairs]
            results = search(classifier, x, jobs, seed + len(total), hard(y), train_mode=train_mode)
            for (weight, term), found in zip(pairs, results, strict=True):
                value, figures = term.value(read, found.image.unbind(1), y)
                total.append(weight * value)
                names = (f"_{n}" if n > 1 else "" for n in itertools.count(1))
                suffix = next(s for s in names if next(iter(figures)) + s not in measured)
                measured |= {name + suffix: figure.detach() for name, figure in figures.items()}
        loss = sum(total[1:], total[0])
        self.measured = {"loss": loss.detach(), **measured}
        return loss


class Term(Objective, ABC):
    """One search, and a loss on the points that it finds.

    Attributes:
        strength: A further factor on its weight, for schedules to set. It starts at 1.
    """

    def __init__(self, job: Job, search_mode: str) -> None:
        super().__init__([])
        check_choice("search_mode", search_mode, ("eval", "train"))
        self.job, self.search_mode, self.strength = job, search_mode, 1.0

    @property
    def terms(self) -> list[tuple[float, "Term"]]:
        return [(1.0, self)]

    @abstractmethod
    def value(
        self, read: Read, points: Sequence[Tensor], y: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and figures to report."""

    def _describe(self, **extra: Any) -> str:
        job = self.job
        settings = {"steps": job.steps, "step_size": float(f"{job.size(0):.4g}"), **extra}
        if self.search_mode != "eval":
            settings["search_mode"] = self.search_mode
        listed = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        return f"{type(self).__name__}({job.threat!r}, {listed})"
