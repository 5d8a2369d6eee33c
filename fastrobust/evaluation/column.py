"""What an evaluation found under one threat or attack."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from fastrobust.evaluation.parameters import Parameters

# The codes of the samples that no stage broke.
STANDING, MISCLASSIFIED, SKIPPED = -1, -2, -3


@dataclass
class Stage:
    """One part of an attack. `forward` and `backward` count images through the network."""

    name: str
    broken: int = 0
    forward: int = 0
    backward: int = 0


class Gallery(NamedTuple):
    """A few broken samples, with their images as [0, 1] pixels and their classes."""

    rows: Tensor
    clean: Tensor
    result: Tensor
    labels: Tensor
    answers: Tensor


@dataclass(eq=False)
class Column:
    """The verdicts under one name.

    Attributes:
        attack: The threat or configured attack, as text.
        broken_by: For each sample, the number of the stage that broke it, or a code.
        ball: The lp threat's name and radius, if the results lie in a single one.
        bounded: Whether the attack keeps to a radius at all.
        fingerprint: Of what the text leaves out about code that is not this library's.
        suites: Those that have run, in order. There are none for a configured attack.
        after: The columns whose broken samples this one skipped. If there are any, it gives no
            accuracy of its own, and serves only a union that includes them.
        notes: Departures from the usual procedure, and what the bound is in pixels.
        parameters: Those of the examples, where a parameter is not the image itself.
    """

    attack: str
    broken_by: Tensor
    ball: tuple[str, float] | None = None
    bounded: bool = True
    fingerprint: str = ""
    suites: list[str] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    examples: Tensor | None = None
    gallery: Gallery | None = None
    parameters: Parameters = field(default_factory=Parameters)

    @property
    def standing(self) -> Tensor:
        return self.broken_by == STANDING

    def stage(self, name: str) -> Stage:
        if name not in (stage.name for stage in self.stages):
            self.stages.append(Stage(name))
        return next(stage for stage in self.stages if stage.name == name)

    def fell(self, name: str, rows: Tensor) -> None:
        stage = self.stage(name)
        stage.broken += len(rows)
        self.broken_by[rows] = self.stages.index(stage)

    def inherit(self, name: str, other: "Column") -> bool:
        """A break within a ball is also one within any ball of that norm that is no smaller."""
        if not (self.ball and other.ball) or other.ball[0] != self.ball[0]:
            return False
        fits = other.ball[1] <= self.ball[1]
        rows = (self.standing & (other.broken_by >= 0) & fits).nonzero()[:, 0]
        if len(rows):
            self.fell(f"as under {name}", rows)
            self.notes = list(dict.fromkeys([*self.notes, "with the breaks of other columns"]))
            if self.examples is not None and other.examples is not None:
                self.examples[rows] = other.examples[rows]
        return bool(len(rows))

    @property
    def method(self) -> str:
        names = {"fast": "the fast suite", "autoattack": "AutoAttack"}
        suites = ", then ".join(names[suite] for suite in self.suites)
        notes = f" ({'; '.join(self.notes)})" if self.notes else ""
        return self.attack + f": {suites}" * bool(suites) + notes
