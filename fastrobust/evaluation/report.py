"""The result of an evaluation."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrobust.checks import check_choice
from fastrobust.evaluation import storage
from fastrobust.evaluation.column import Column
from fastrobust.evaluation.page import render_page
from fastrobust.files import written
from fastrobust.tables import format_csv, format_latex, format_table

Where = str | os.PathLike | None

_Z = 1.959964  # For 95%.


def wilson_interval(count: int, total: int) -> tuple[float, float]:
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def _fraction(verdicts: Tensor) -> float:
    return int(verdicts.sum()) / len(verdicts)


class Line(NamedTuple):
    """A line of a report's table. `kind` is clean, threat, group or union."""

    name: str
    kind: str
    verdicts: Tensor

    @property
    def correct(self) -> int:
        return int(self.verdicts.sum())

    @property
    def accuracy(self) -> float:
        return _fraction(self.verdicts)

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.correct, len(self.verdicts))

    def cells(self) -> tuple[str, ...]:
        low, high = self.interval
        count = f"{self.correct}/{len(self.verdicts)}"
        return self.name, f"{self.accuracy:.1%}", count, f"{low:.1%} to {high:.1%}"


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """Verdicts for each sample, in data set order. Print it for a table.

    Attributes:
        correct: Whether each clean image is classified correctly.
        columns: By name, all that was found under each threat or attack.
        members: The names in each group.
        protocol: The settings and versions, and digests of the weights and the data.
        doubts: The warnings that are about the model, and not about one threat.
        pending: The names that an interrupted evaluation had yet to finish.
    """

    correct: Tensor
    columns: dict[str, Column]
    members: dict[str, list[str]] = field(default_factory=dict)
    protocol: dict[str, Any] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)

    HEADER = "", "accuracy", "correct", "95% interval"

    @property
    def clean(self) -> float:
        return _fraction(self.correct)

    @property
    def robust(self) -> dict[str, Tensor]:
        """By name, whether each sample is correct when clean and under that attack.

        A column that skipped samples is not among them.
        """
        return {name: column.standing for name, column in self.columns.items() if not column.after}

    @property
    def accuracy(self) -> dict[str, float]:
        return {name: _fraction(verdicts) for name, verdicts in self.robust.items()}

    @property
    def examples(self) -> dict[str, Tensor]:
        """By name, an image for each sample: a misclassified one, if one was found."""
        return {n: c.examples for n, c in self.columns.items() if c.examples is not None}

    @property
    def parameters(self) -> dict[str, Mapping[int, Tensor]]:
        """By name and by sample, the flow, lattice or other parameter that renders its example."""
        return {n: c.parameters for n, c in self.columns.items() if c.parameters}

    @property
    def attacks(self) -> dict[str, str]:
        """By name, what was run."""
        return {name: column.method for name, column in self.columns.items()}

    @property
    def passes(self) -> dict[str, tuple[int, int]]:
        """By name, how many images went forwards and backwards through the network."""
        return {
            name: (sum(s.forward for s in column.stages), sum(s.backward for s in column.stages))
            for name, column in self.columns.items()
        }

    @property
    def _general(self) -> list[str]:
        unfinished = f"The evaluation was interrupted before {self.pending}, so no union has them."
        return self.doubts + [unfinished] * bool(self.pending)

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt a figure."""
        own = ((name, text) for name, column in self.columns.items() for text in column.warnings)
        return [*self._general, *(f"Under {name!r}, {text}" for name, text in own)]

    @property
    def _bounded(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.bounded]

    @property
    def union(self) -> float:
        """The share of samples that withstand every attack that keeps to a radius."""
        if (self.columns or self.pending) and not self._bounded:
            raise ValueError(
                "No finished attack here keeps to a radius, so there is no union. For an unbounded "
                "one, use accuracy[name] or union_of(name)."
            )
        return _fraction(self._survivors(self._bounded))

    @property
    def groups(self) -> dict[str, float]:
        return {group: self.union_of(*names) for group, names in self.members.items()}

    def union_of(self, *names: str) -> float:
        if not names:
            raise ValueError(f"union_of needs at least one of the names {list(self.columns)}.")
        return _fraction(self._survivors(names))

    def _survivors(self, names: Iterable[str]) -> Tensor:
        names = list(names)
        for name in names:
            check_choice("A threat's name", name, self.columns)
            if missing := [other for other in self.columns[name].after if other not in names]:
                raise ValueError(
                    f"{name!r} attacked only the survivors of {missing}, so it says nothing "
                    "without them. Evaluate without union_only."
                )
        return torch.stack([self.correct, *(self.columns[n].standing for n in names)]).all(0)

    def after_each_stage(self, name: str) -> dict[str, float]:
        """The accuracy left after each stage of a column, such as each member of AutoAttack."""
        left, shares = int(self.correct.sum()), {}
        self._survivors([name])
        for stage in self.columns[name].stages:
            shares[stage.name] = (left := left - stage.broken) / len(self.correct)
        return shares

    @property
    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """For each norm, the accuracy at each radius that a suite ran, from 0."""
        points: dict[str, dict[float, float]] = {}
        for name, accuracy in self.accuracy.items():
            if (column := self.columns[name]).suites and column.ball:
                points.setdefault(column.ball[0], {0.0: self.clean})[column.ball[1]] = accuracy
        return {norm: sorted(curve.items()) for norm, curve in points.items()}

    def lines(self) -> list[Line]:
        lines = [Line("clean", "clean", self.correct)]
        lines += [Line(name, "threat", verdicts) for name, verdicts in self.robust.items()]
        lines += [Line(g, "group", self._survivors(names)) for g, names in self.members.items()]
        if len(self._bounded) > 1:
            name = "union" if len(self._bounded) == len(self.columns) else "union of the bounded"
            lines.append(Line(name, "union", self._survivors(self._bounded)))
        return lines

    def __repr__(self) -> str:
        parts = [format_table(self.HEADER, [line.cells() for line in self.lines()])]
        if self.columns:
            rows = [(n, method, f"{sum(self.passes[n]):,}") for n, method in self.attacks.items()]
            listed = format_table(("", "attack", "passes"), rows, numbers=False)
            parts += ["", listed, "", "A stronger attack can only lower these accuracies."]
        return "\n".join([*parts, *(f"Warning: {warning}" for warning in self.warnings)])

    def data(self) -> dict[str, Any]:
        """What `to_json` writes."""
        table = [
            {
                "name": line.name,
                "kind": line.kind,
                "correct": line.correct,
                "accuracy": line.accuracy,
                "interval": line.interval,
            }
            for line in self.lines()
        ]
        return {
            "format": storage.FORMAT,
            "version": storage.VERSION,
            "table": table,
            "warnings": self.warnings,
            "protocol": self.protocol,
            "doubts": self.doubts,
            "pending": self.pending,
            "members": self.members,
            "correct": self.correct.int().tolist(),
            "columns": {name: storage.column_data(column) for name, column in self.columns.items()},
        }

    def save(self, folder: str | os.PathLike) -> None:
        """Write it all, examples included, in place of any report that is in the folder."""
        storage.save(Path(folder), self.data(), self.columns, {})

    @classmethod
    def load(cls, folder: str | os.PathLike, *, examples: bool = True) -> "Report":
        """Read what `save` or ``evaluate(out=)`` wrote, or a file from `to_json`."""
        return cls(*storage.load(Path(folder), examples))

    def to_json(self, path: Where = None) -> str:
        """All but the images. Like the other exports, it writes the text too if given a path."""
        if path is not None and storage.is_index(Path(path)):
            raise ValueError(f"{path} is the index of a saved report. Use another file, or save().")
        return written(json.dumps(self.data()), path)

    def to_csv(self, path: Where = None) -> str:
        header = (
            "name",
            "kind",
            "accuracy",
            "correct",
            "samples",
            "low",
            "high",
            "attack",
            "warnings",
        )
        rows: list[list[str | float]] = []
        for line in self.lines():
            names = {"threat": [line.name], "group": self.members.get(line.name, [])}
            involved = names.get(line.kind, self._bounded * (line.kind == "union"))
            doubts = [
                *self._general,
                *(w for name in involved for w in self.columns[name].warnings),
            ]
            method = self.attacks[line.name] if line.kind == "threat" else ""
            figures = line.accuracy, line.correct, len(self.correct), *line.interval
            rows.append([line.name, line.kind, *figures, method, " ".join(doubts)])
        return written(format_csv(header, rows), path)

    def to_latex(self, path: Where = None) -> str:
        notes = [f"{name}: {method}." for name, method in self.attacks.items()]
        notes += [f"Warning: {warning}" for warning in self.warnings]
        text = format_latex(self.HEADER, [line.cells() for line in self.lines()], notes)
        return written(text, path)

    def to_html(self, path: Where = None) -> str:
        """One page that needs no other file: the table, curves, a gallery and the protocol."""
        return written(render_page(self), path)
