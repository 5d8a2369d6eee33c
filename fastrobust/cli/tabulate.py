"""Finds the reports that the command `report` is given, and the rows that they belong to."""

import glob
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fastrobust as fr
from fastrobust.cli.runs import EVALUATION, SEED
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
            pattern = text[sign.end() :]
            if pattern and (found := [pattern] if Path(pattern).exists() else glob.glob(pattern)):
                return text[: sign.start()], sorted(found)
    return None, [text]


def _differences(places: Sequence[Path]) -> list[str]:
    indexes = [place.parent / training.INDEX for place in places]
    runs = [json.loads(index.read_bytes())["binding"] for index in indexes if index.exists()]
    keys = {key for run in runs for key in run} - _SEEDED
    return sorted(key for key in keys if len({repr(run[key]) for run in runs if key in run}) > 1)


def tabulate(texts: Sequence[str], examples: bool) -> Any:
    """One report, or a row for each name. Folders that differ only in their seed share one."""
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
    automatic = not any(name for name, _ in named)
    if automatic and len(everywhere) == 1:
        return fr.Report.load(everywhere[0], examples=examples)
    for name, places in rows.items():
        if odd := _differences(places):
            raise ValueError(
                f"The runs of {name!r} would be averaged as seeds, but differ in their "
                f"{' and '.join(odd)}. Give them rows of their own with NAME=FOLDER."
            )
    short = {Path(name).name: places for name, places in rows.items()}
    return fr.combine(short if automatic and len(short) == len(rows) else rows)
