"""Runs in the columns of a paper's table, with its figures wherever its protocol was followed."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import fastrobust as fr
from fastrobust.cli.catalogue import Table
from fastrobust.evaluation.combine import Spread, Summary
from fastrobust.files import written
from fastrobust.tables import format_table

FILE, FORMAT, VERSION = "recipe.json", "fastrobust recipe", 1
PUBLISHED = " (published)"


def _stored(folder: Path | None) -> Table:
    if folder is None or not (folder / FILE).exists():
        return {"settings": {}, "papers": {}}
    try:
        stored = json.loads((folder / FILE).read_bytes())
        if (stored["format"], stored["version"]) == (FORMAT, VERSION):
            return {key: stored[key] for key in ("settings", "papers")}
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(
        f"{folder / FILE} is damaged, or from a later fastrobust. Remove it, or upgrade."
    )


class Finished(NamedTuple):
    """A report, with what the command stored beside it, if anything.

    Attributes:
        papers: By protocol, what `paper_of` gave. The last is the one in use.
    """

    report: fr.Report
    settings: Table
    papers: dict[str, Table]

    def save(self, folder: Path) -> None:
        earlier = {k: v for k, v in _stored(folder)["papers"].items() if k not in self.papers}
        stored = {"format": FORMAT, "version": VERSION, "settings": self.settings}
        stored["papers"] = earlier | self.papers
        written(json.dumps(stored, indent=2, default=str), folder / FILE)

    @classmethod
    def load(cls, report: fr.Report, folder: Path | None) -> "Finished":
        return cls(report, **_stored(folder))

    @property
    def paper(self) -> Table:
        return next(reversed(self.papers.values()), {})

    def under(self, protocol: str) -> "Finished":
        if protocol not in self.papers:
            raise ValueError(
                f"A run has the protocols {list(self.papers)}, and not {protocol!r}. Repeat its "
                f"command with protocol={protocol}."
            )
        return self._replace(papers={protocol: self.papers[protocol]})

    @property
    def threats(self) -> list[str]:
        columns = self.paper.get("columns", {}).values()
        return list(dict.fromkeys(name for column in columns for name in column["threats"]))

    def shares(self) -> dict[str, float]:
        found, report = {"clean": self.report.clean}, self.report
        for name, column in self.paper["columns"].items():
            threats, stage = column["threats"], column["stage"]
            if threats and not stage:
                found[name] = report.union_of(*threats)
            elif threats and stage in (stages := report.after_each_stage(*threats)):
                found[name] = stages[stage]
        return found

    def published(self) -> tuple[dict[str, Spread], list[str]]:
        """The figures that were measured as this report's were, and how it differs otherwise."""
        paper, report = self.paper, self.report
        if "figures" not in paper:
            return {}, []
        whole = [f"it is of {paper['samples']:,} images"] * (
            len(report.correct) != paper["samples"]
        )
        precise = paper["precision"] in (None, report.protocol["precision"])
        whole += [f"its precision is {paper['precision']}"] * (not precise)
        used = {name: [c.attack, c.fingerprint, c.suites] for name, c in report.columns.items()}
        odd = [name for name in self.threats if used[name] != paper["attacks"].get(name)]
        figures = {
            name: Spread(mean, [*deviation, math.nan][0], paper["runs"])
            for name, (mean, *deviation) in paper["figures"].items()
            if not whole and not {*odd} & {*paper["columns"][name]["threats"]}
        }
        return figures, whole + [f"it attacks {', '.join(odd)} otherwise"] * bool(odd)


def _notes(paper: Table, shown: bool, causes: Sequence[str]) -> list[str]:
    notes = []
    if shown:
        notes += [f"Published figures are from {paper['source']}.", *paper["notes"]]
        if odd := ", ".join(paper["trained_otherwise"]):
            notes.append(f"Training here differed from the paper's recipe in {odd}.")
        if not paper["as_the_authors"]:
            notes.append("Training here had this library's defaults, and not authors=true.")
    if causes:
        which = "The other figures" if shown else "Figures"
        notes.append(f"{which} of {paper['source']} are left out, as {' and '.join(causes)}.")
    return notes


def _whole(runs: Sequence[Finished], protocol: str) -> bool:
    """Whether each run has this protocol's columns, and every threat that those need."""
    own = [run.under(protocol) for run in runs if protocol in run.papers]
    return len(own) == len(runs) and all(
        r.threats and {*r.threats} <= {*r.report.robust} for r in own
    )


def _row(name: str, runs: Sequence[Finished], others: Sequence[str]) -> Summary:
    """The mean over seeds, and the published figures that every one of them may stand beside."""
    kept = [*runs[0].threats, *others]
    reports = [
        replace(r.report, columns={n: r.report.columns[n] for n in kept}, members={}) for r in runs
    ]
    notes = fr.combine({name: reports}).notes
    shares = [run.shares() | {n: run.report.accuracy[n] for n in others} for run in runs]
    common = [column for column in shares[0] if all(column in each for each in shares)]
    cells = {name: {column: Spread.of([each[column] for each in shares]) for column in common}}
    chosen = max(runs, key=lambda run: run.paper.get("runs", 0))
    figures, causes = chosen.published()[0], list[str]()
    for allowed, own in (run.published() for run in runs):
        figures, causes = {k: v for k, v in figures.items() if k in allowed}, own or causes
    if figures:
        cells[chosen.paper["row"] + PUBLISHED] = figures
    return Summary(cells, notes + _notes(chosen.paper, bool(figures), causes))


def beside(rows: Mapping[str, Sequence[Finished]]) -> Summary | None:
    """In the columns of the latest protocol that all the runs have whole, if there is one."""
    runs = [run for own in rows.values() for run in own]
    protocol = next((name for name in reversed(runs[0].papers) if _whole(runs, name)), None)
    if protocol is None:
        return None
    first = runs[0].under(protocol)
    others = [name for name in first.report.robust if all(name in r.report.robust for r in runs)]
    others = [name for name in others if name not in (*first.threats, *first.paper["columns"])]
    parts = [_row(name, [r.under(protocol) for r in own], others) for name, own in rows.items()]
    notes = [note for part in parts for note in part.notes]
    if len({run.report.protocol["data"] for run in runs}) > 1:
        notes.append("Warning: the rows are not all of the same images.")
    for name in [*first.threats, *others]:
        columns = [run.report.columns[name] for run in runs if name in run.report.columns]
        if len({(column.attack, *column.suites) for column in columns}) > 1:
            notes.append(f"Warning: {name!r} is not the same attack in every row.")
    cells = {name: row for part in parts for name, row in part.cells.items()}
    return Summary(cells, list(dict.fromkeys(notes)))


def text_of_run(run: Finished) -> str:
    """The report, and under it the paper's columns as lines."""
    if (summary := beside({"here": [run]})) is None:
        return str(run.report)
    rows = [
        [name, *(str(cells.get(name, "")) for cells in summary.cells.values())]
        for name in summary.cells["here"]
    ]
    table = format_table(["%", "here", "published"][: 1 + len(summary.cells)], rows)
    notes = [note for note in summary.notes if not note.startswith("Warning for")]
    return "\n".join([str(run.report), "", table, *notes])
