"""Finds the runs that the command `report` is given, and makes their table or figure."""

import glob
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import fastrobust as fr
from fastrobust.analysis.runs import Curves, Sweep
from fastrobust.cli.beside import Finished, beside
from fastrobust.cli.published import differences, flat
from fastrobust.cli.runs import EVALUATION, SEED
from fastrobust.evaluation.combine import Summary
from fastrobust.evaluation.storage import INDEX
from fastrobust.training import folder as training

_SEEDED = {"seed", "data", "validation"}  # The seed chooses what is held out.


def _place(folder: str) -> Path:
    inner = Path(folder, EVALUATION)
    return (
        inner if inner.is_dir() or Path(folder, training.INDEX).exists() else Path(folder)
    ).resolve()


def _named(text: str) -> tuple[str | None, list[str]]:
    """A shell does not expand the pattern in ``NAME=runs/a*``."""
    if not Path(text).exists():
        for sign in re.finditer("=", text):
            name, pattern = text[: sign.start()], text[sign.end() :]
            if "/" in name and Path(name).parent.is_dir():  # The sign is an override's, in a path.
                break
            if pattern and (found := [pattern] if Path(pattern).exists() else glob.glob(pattern)):
                return name, sorted(found)
        if "*" in text:
            if not (found := glob.glob(text)):
                raise FileNotFoundError(f"No folder matches {text}.")
            return None, sorted(found)
    return None, [text]


def _differences(places: Sequence[Path]) -> list[str]:
    indexes = [place.parent / training.INDEX for place in places]
    runs = [json.loads(index.read_bytes())["binding"] for index in indexes if index.exists()]
    keys = {key for run in runs for key in run} - _SEEDED
    return sorted(key for key in keys if len({repr(run[key]) for run in runs if key in run}) > 1)


def runs_in(
    texts: Sequence[str], examples: bool, protocol: str | None
) -> Finished | dict[str, list[Finished]]:
    """One run, or a row for each name. Folders that differ only in their seed share one."""
    rows, named = defaultdict[str, list[Path]](list), [_named(text) for text in texts]
    for name, folders in named:
        for folder in folders:
            places = rows[name or SEED.sub("", str(Path(folder)))]
            places += [_place(folder)] * (_place(folder) not in places)
    everywhere = [place for places in rows.values() for place in places]
    runs = (place for place in everywhere if (place.parent / training.INDEX).exists())
    if unfinished := [str(place.parent) for place in runs if not (place / INDEX).exists()]:
        raise ValueError(
            f"These runs have no evaluation yet: {'; '.join(unfinished)}. Repeat their commands, "
            "or leave them out."
        )

    def load(place: Path, examples: bool = False) -> Finished:
        report = fr.Report.load(place, examples=examples)
        run = Finished.load(report, place.parent if place.name == EVALUATION else None)
        return run.under(protocol) if protocol else run

    automatic = not any(name for name, _ in named)
    if automatic and len(everywhere) == 1:
        return load(everywhere[0], examples)
    for name, places in rows.items():
        if odd := _differences(places):
            raise ValueError(
                f"The runs of {name!r} would be averaged as seeds, but differ in their "
                f"{' and '.join(odd)}. Give them rows of their own with NAME=FOLDER."
            )
    short = {Path(name).name: places for name, places in rows.items()}
    chosen = short if automatic and len(short) == len(rows) else rows
    return {name: list(map(load, places)) for name, places in chosen.items()}


def summary(rows: Mapping[str, Sequence[Finished]]) -> Summary:
    return beside(rows) or fr.combine({name: [r.report for r in own] for name, own in rows.items()})


def sweep(rows: Mapping[str, Sequence[Finished]]) -> Sweep:
    """Against a setting, if the rows differ in that one number alone. It has no published rows."""
    cells = (whole := summary(rows)).cells
    for note in whole.notes:
        if note.startswith("Warning"):
            warnings.warn(note.removeprefix("Warning").lstrip(": "), stacklevel=1)
    ours, settings = (
        Summary({row: cells[row] for row in rows}, []),
        [o[0].settings for o in rows.values()],
    )
    odd = {k for s in settings for k in differences(settings[0], s)} if all(settings) else set()
    if len(odd) == 1:
        places = [flat(each).get(key := min(odd)) for each in settings]
        if all(type(p) in (int, float) for p in places) and len(set(places)) == len(places):
            return Sweep(ours, key.partition(".")[2], places)  # type: ignore[arg-type]
    return Sweep(ours)


def curves(texts: Sequence[str]) -> Curves:
    """Each folder is a line of its own. Its run need not be finished."""
    histories = {}
    for name, folders in map(_named, texts):
        for folder in folders:
            if not (path := Path(folder, training.METRICS)).exists():
                raise FileNotFoundError(
                    f"{folder} has no {training.METRICS}: no epoch has ended there."
                )
            label = name if name and len(folders) == 1 else Path(folder).resolve().name
            label = folder if label in histories else label
            histories[label] = list(map(json.loads, path.read_bytes().splitlines()))
    return fr.analysis.curves(histories)
