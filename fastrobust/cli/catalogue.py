"""Reads the packaged recipes, protocols and tables by name, or a user's file in their place."""

import copy
import functools
import re
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from fastrobust.checks import check_choice, suggest

Table = dict[str, Any]

_FOLDERS = {"recipe": ".", "protocol": "protocols", "table": "tables"}
_KEYS: dict[str, dict[str, Any]] = {
    "protocol": {"notes": list, "values": dict, "evaluate": dict, "columns": dict},
    "table": {"protocol": str, "seeds": list, "first": dict, "rows": list | dict},
}


@functools.cache
def texts(kind: str) -> dict[str, str]:
    """By name, with the numbers in names in their order."""
    files = resources.files("fastrobust.recipes").joinpath(_FOLDERS[kind]).iterdir()
    found = {f.name[:-5]: f.read_text("utf-8") for f in files if f.name.endswith(".toml")}
    order = sorted(found, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(4), name))
    return {name: found[name] for name in order}


_parsed = functools.cache(tomllib.loads)


def read(kind: str, name: Any) -> Table:
    if not isinstance(name, str):
        raise ValueError(f"A {kind} is named by text, but got {name!r}.")
    if name not in texts(kind) and not Path(name).is_file():
        raise FileNotFoundError(
            f"{name} is no file, and no {kind}.{suggest(name, texts(kind))} `fastrobust "
            f"{'reproduce' if kind == 'table' else 'recipes'}` lists them."
        )
    try:
        text = texts(kind).get(name) or Path(name).read_text("utf-8-sig")
        table = copy.deepcopy(_parsed(text))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(
            f'{name} is not TOML in UTF-8: {error}. Text and fractions need quotes: "8/255".'
        ) from None
    for key, value in table.items() if kind in _KEYS else ():
        check_choice(f"A key of {name}", key, kinds := {"description": str, **_KEYS[kind]})
        if not value or not isinstance(value, kinds[key]):
            raise ValueError(f"In {name}, {key} cannot be {value!r}.")
    return table


def descriptions(kind: str) -> dict[str, str]:
    return {name: read(kind, name)["description"] for name in texts(kind)}
