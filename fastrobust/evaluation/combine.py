"""Several reports in one table, and two models compared sample by sample."""

import json
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from fastrobust.evaluation.report import Report, Where
from fastrobust.files import written
from fastrobust.tables import format_csv, format_latex, format_table

Saved = Report | str | os.PathLike


def _open(report: Saved) -> Report:
    return report if isinstance(report, Report) else Report.load(report, examples=False)


def _meanings(report: Report) -> dict[str, object]:
    """What each line of the table measures, whichever suite ran."""
    attacks = {  # With other weights in its feature network, LPIPS is another threat.
        name: c.attack + f" with weights {c.fingerprint[:8]}" * ("LPIPS(" in c.attack)
        for name, c in report.columns.items()
    }
    bounded = [name for name, column in report.columns.items() if column.bounded]
    lines = report.lines()
    if len({line.name for line in lines}) < len(lines):
        raise ValueError("A threat or group is named 'clean' or 'union'. Rename it to combine it.")
    names = {"clean": [], "union": bounded}
    return {
        line.name: sorted(
            attacks[n] for n in names.get(line.kind, report.members.get(line.name, [line.name]))
        )
        for line in lines
    }


def _common_lines(reports: Sequence[Report]) -> list[str]:
    """The lines that all have. The reports must share their samples, and what each line means."""
    if len({report.protocol["data"] for report in reports}) > 1:
        counts = sorted({len(report.correct) for report in reports})
        raise ValueError(
            f"The reports are not of the same images and labels in the same order (they have "
            f"{' or '.join(map(str, counts))} samples). Evaluate with one data set and one limit."
        )
    first, *others = map(_meanings, reports)
    common = [name for name in first if all(name in other for other in others)]
    for name in common:
        for other in others:
            if other[name] != first[name]:
                raise ValueError(
                    f"{name!r} is {first[name]} in one report, but {other[name]} in another."
                )
    return common


class Spread(NamedTuple):
    """Over a model's runs: the mean, and the standard deviation, which is NaN for a single run."""

    mean: float
    std: float
    runs: int

    @classmethod
    def of(cls, shares: Sequence[float]) -> "Spread":
        deviation = statistics.stdev(shares) if len(shares) > 1 else math.nan
        return cls(statistics.fmean(shares), deviation, len(shares))

    def __str__(self) -> str:
        return f"{100 * self.mean:.1f}" + f" ± {100 * self.std:.1f}" * (self.runs > 1)


@dataclass(frozen=True, repr=False)
class Summary:
    """A row for each model and a column for each accuracy. Print it for a table, in percent."""

    cells: dict[str, dict[str, Spread]]
    notes: list[str]

    @property
    def names(self) -> list[str]:
        """Of the columns. A row may lack some."""
        fullest = sorted(self.cells.values(), key=len, reverse=True)
        return list(dict.fromkeys(name for cells in fullest for name in cells))

    def _table(self) -> tuple[list[str], list[list[str]]]:
        names = self.names
        rows = [
            [
                model,
                str(max(c.runs for c in cells.values())),
                *(str(cells.get(n, "")) for n in names),
            ]
            for model, cells in self.cells.items()
        ]
        return ["", "runs", *names], rows

    def __repr__(self) -> str:
        return "\n".join([format_table(*self._table()), *self.notes])

    def to_json(self, path: Where = None) -> str:
        cells = {
            model: {k: c._asdict() | ({} if c.runs > 1 else {"std": None}) for k, c in row.items()}
            for model, row in self.cells.items()
        }
        return written(json.dumps({"cells": cells, "notes": self.notes}), path)

    def to_latex(self, path: Where = None) -> str:
        return written(format_latex(*self._table(), self.notes), path)

    def to_csv(self, path: Where = None) -> str:
        rows: list[list[str | float]] = [
            [
                model,
                name,
                cell.mean,
                cell.std if cell.runs > 1 else "",
                cell.runs,
                " ".join(self.notes),
            ]
            for model, cells in self.cells.items()
            for name, cell in cells.items()
        ]
        return written(format_csv(("model", "name", "mean", "std", "runs", "notes"), rows), path)


def _notes(models: Mapping[str, Sequence[Report]], common: Sequence[str]) -> list[str]:
    reports = [report for runs in models.values() for report in runs]
    notes = [
        f"Warning for {m}: {w}" for m, runs in models.items() for r in runs for w in r.warnings
    ]
    for name in common:
        if len({tuple(r.columns[name].suites) for r in reports if name in r.columns}) > 1:
            notes.append(f"Warning: {name!r} was not attacked with the same suite in every report.")
    if left := [
        line.name for report in reports for line in report.lines() if line.name not in common
    ]:
        notes.append(f"Left out, as some reports lack them: {', '.join(dict.fromkeys(left))}.")
    return list(dict.fromkeys(notes))


def combine(reports: Sequence[Saved] | Mapping[str, Saved | Sequence[Saved]]) -> Summary:
    """One table of mean and spread, from one model's runs or from a dict of models' runs.

    A run is a `Report`, or the folder of a saved one.
    """
    named = reports if isinstance(reports, Mapping) else {"model": reports}
    models = {
        str(model): [_open(run) for run in (runs if isinstance(runs, list | tuple) else [runs])]  # type: ignore[arg-type]
        for model, runs in named.items()
    }
    if not models or not all(models.values()):
        raise ValueError("combine needs at least one report for each model. Check the paths.")
    common = _common_lines([report for runs in models.values() for report in runs])

    def spread(runs: Sequence[Report], name: str) -> Spread:
        return Spread.of([line.accuracy for r in runs for line in r.lines() if line.name == name])

    cells = {model: {name: spread(runs, name) for name in common} for model, runs in models.items()}
    return Summary(cells, _notes(models, common))


class Difference(NamedTuple):
    """The samples that only one of two models gets right, by their rows in the reports."""

    only_first: Tensor
    only_second: Tensor

    @property
    def p_value(self) -> float:
        """Of McNemar's exact test, two-sided: the chance of such a split between equal models."""
        counts = len(self.only_first), len(self.only_second)
        total, ways, tail = sum(counts), 1, 0
        for k in range(min(counts) + 1):
            tail, ways = tail + ways, ways * (total - k) // (k + 1)
        return min(2 * tail / 2**total, 1.0)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Print it for a table."""

    differences: dict[str, Difference]
    summary: Summary

    def __repr__(self) -> str:
        rows = [
            [
                name,
                *(f"{cells[name].mean:.1%}" for cells in self.summary.cells.values()),
                *(str(len(samples)) for samples in difference),
                f"{difference.p_value:.2g}",
            ]
            for name, difference in self.differences.items()
        ]
        header = "", "first", "second", "only first", "only second", "p"
        return "\n".join([format_table(header, rows), *self.summary.notes])


def compare(first: Saved, second: Saved) -> Comparison:
    """Compare two models' reports on the same data, sample by sample."""
    reports = _open(first), _open(second)
    summary = combine({"first": reports[0], "second": reports[1]})
    one, other = ({line.name: line.verdicts for line in report.lines()} for report in reports)
    differences = {
        name: Difference(
            (one[name] & ~other[name]).nonzero()[:, 0], (other[name] & ~one[name]).nonzero()[:, 0]
        )
        for name in summary.cells["first"]
    }
    return Comparison(differences, summary)
