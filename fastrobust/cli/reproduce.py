"""Runs every row of a table: a paper's, or a user's own list of recipes and overrides."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastrobust.checks import check_count
from fastrobust.cli import runs
from fastrobust.cli.beside import Finished
from fastrobust.cli.catalogue import Table
from fastrobust.cli.config import Config, key_of
from fastrobust.cli.expressions import plain
from fastrobust.cli.published import words
from fastrobust.training.rex import RExSchedule

_MACHINE = "root", "device"  # What a run outside the table shares with its rows.


class Step(NamedTuple):
    """`row` is None for a run that only makes weights for the others."""

    row: str | None
    words: list[str]
    config: Config


def _short(override: str) -> str:
    return re.sub(r"^(values|train|data)\.|\.name$", "", key_of(override))


def _steps(table: Table, overrides: Sequence[str]) -> Iterator[tuple[str | None, list[str]]]:
    keys, done = {text: _short(text) for text in overrides}, set()
    for value, recipe in table.get("first", {}).items():
        if value not in keys.values():
            yield None, [recipe, *(t for t, key in keys.items() if key in _MACHINE)]
    rows = {row: words(table, row) for row in table["rows"]}
    known = {row: Config.of(own[0], own[1:]).needed for row, own in rows.items()}
    seeded = "seed" in keys.values()
    for row, own in rows.items():
        foreign = set().union(*known.values()) - known[row]  # Such as REx's start, for Avg.
        given = [text for text, key in keys.items() if key not in foreign]
        recipe, *settings = shlex.split(row)
        if overruled := [t for t in given if keys[t] in map(_short, settings)]:
            kept = (word for word in settings if _short(word) not in keys.values())
            row = shlex.join([recipe, *kept, *overruled])
            own = [word for word in own if word not in settings] + shlex.split(row)[1:]
            given = [text for text in given if text not in overruled]
        if (same := frozenset([*own, *given])) in done:
            continue
        done.add(same)
        seeds = [0] if seeded else table.get("seeds", [0])
        if len(set(seeds)) < len(seeds) or (seeds != [0] and "seed" in map(_short, settings)):
            raise ValueError(
                f"The row {row!r} would not get each of the seeds {seeds} once. List each once, "
                "and leave seed= out of the rows."
            )
        for seed in seeds:
            yield row, [*own, *given, *[f"seed={seed}"] * bool(seed)]


def plan(table: Table, overrides: Sequence[str]) -> list[Step]:
    """Overrides go to every row, and each row's settings are checked before any runs."""
    steps = [Step(row, own, Config.of(own[0], own[1:])) for row, own in _steps(table, overrides)]
    for _, _, config in steps:
        given = config.table.get("train", {})
        callbacks = config.build(given.get("callbacks", []))
        for callback in callbacks if isinstance(callbacks, list) else [callbacks]:
            if isinstance(callback, RExSchedule) and "epochs" in given:
                callback.check_fit(check_count("epochs", plain(given["epochs"], config.values)))
    return steps


def reproduce(table: Table, steps: Sequence[Step]) -> dict[str, list[Finished]]:
    if any(step.row and "evaluate" not in step.config.table for step in steps):
        raise ValueError("Each row of a table needs an evaluation. Give it a protocol.")
    rows = defaultdict(list)
    for number, (row, own, config) in enumerate(steps, 1):
        print(f"\nRun {number} of {len(steps)}: {' '.join(own)}", flush=True)
        _, run = runs.train(config, runs.usual_folder(own[0], config.points), table)
        if row and run:
            for column in run.report.columns.values():
                column.examples = None  # They are on disk, and a table's worth would fill memory.
            rows[row].append(run)
    return rows
