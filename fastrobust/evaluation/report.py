"""The result of an evaluation."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastrobust.checks import check_choice
from fastrobust.tables import format_table

_Z = 1.959964  # For 95%.


def _fraction(verdicts: Tensor) -> float:
    return int(verdicts.sum()) / len(verdicts)


def wilson_interval(count: int, total: int) -> tuple[float, float]:
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """Verdicts for each sample, in data set order. Print it for a table.

    Attributes:
        correct: Whether each clean image is classified correctly.
        robust: By name, whether each sample is correct when clean and under that attack.
        examples: By name, each sample's misclassified image if one was found, and otherwise the
            last one tried. Empty if they were not kept.
        attacks: By name, what was run.
        warnings: Reasons to doubt a figure.
        unbounded: The attacks that keep to no radius. They join a union only when named.
    """

    correct: Tensor
    robust: dict[str, Tensor]
    examples: dict[str, Tensor]
    attacks: dict[str, str]
    warnings: list[str]
    unbounded: list[str] = field(default_factory=list)

    @property
    def _bounded(self) -> list[str]:
        return [name for name in self.robust if name not in self.unbounded]

    @property
    def clean(self) -> float:
        return _fraction(self.correct)

    @property
    def accuracy(self) -> dict[str, float]:
        return {name: _fraction(verdicts) for name, verdicts in self.robust.items()}

    @property
    def union(self) -> float:
        """The share of samples that withstand every bounded attack."""
        return _fraction(self._survivors(*self._bounded))

    def union_of(self, *names: str) -> float:
        if not names:
            raise ValueError(f"union_of needs at least one of the names {list(self.robust)}.")
        return _fraction(self._survivors(*names))

    def _survivors(self, *names: str) -> Tensor:
        for name in names:
            check_choice("A threat's name", name, self.robust)
        return torch.stack([self.correct, *(self.robust[name] for name in names)]).all(0)

    def __repr__(self) -> str:
        columns = [("clean", self.correct), *self.robust.items()]
        if len(self._bounded) > 1:
            name = "union of the bounded" if self.unbounded else "union"
            columns.append((name, self._survivors(*self._bounded)))
        rows = []
        for name, verdicts in columns:
            count, total = int(verdicts.sum()), len(verdicts)
            low, high = wilson_interval(count, total)
            rows.append(
                (name, f"{count / total:.1%}", f"{count}/{total}", f"{low:.1%} to {high:.1%}")
            )
        lines = [format_table(("", "accuracy", "correct", "95% interval"), rows)]
        if self.attacks:
            listed = format_table(("", "attack"), list(self.attacks.items()), numbers=False)
            lines += ["", listed, "", "A stronger attack can only lower these accuracies."]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])
