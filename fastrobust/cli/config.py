"""A run's settings: a recipe or a TOML file, with overrides."""

import inspect
import re
import tomllib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import fastrobust as fr
from fastrobust.checks import suggest
from fastrobust.cli import expressions
from fastrobust.cli.subjects import Data, Model

Table = dict[str, Any]


def _keywords(function: Callable, *others: str) -> list[str]:
    names = inspect.signature(function).parameters
    return [name for name in names if name not in ("model", "data", "out", "verbose", *others)]


_TOP = "description", "objective"
SECTIONS: dict[str, Collection[str] | None] = {
    "values": None,
    "model": _keywords(Model),
    "data": _keywords(Data),
    "train": _keywords(fr.train, "objective"),
    "evaluate": _keywords(fr.evaluate),
}
_OBJECTS = "threats", "validation_threats", "unseen", "callbacks"  # Their text is an expression.
_ASIDE = re.compile(r"evaluate\b|data\.root$|train\.(device|save_seconds|checkpoint_every)$")
_TEXT = "name", "weights", "source", "test", "root", "freeze", "groups"


def recipes() -> dict[str, str]:
    """The text of each, by name."""
    files = sorted(resources.files("fastrobust.recipes").iterdir(), key=lambda file: file.name)
    return {f.name[:-5]: f.read_text("utf-8") for f in files if f.name.endswith(".toml")}


def _text(name: str) -> str:
    if name in recipes():
        return recipes()[name]
    if not Path(name).is_file():
        raise FileNotFoundError(
            f"{name} is no file, and no recipe.{suggest(name, recipes())} `fastrobust recipes` "
            "lists them."
        )
    return Path(name).read_text("utf-8-sig")


def _paths(table: Table) -> list[str]:
    listed = ((s, table.get(s, ()) if keys is None else keys) for s, keys in SECTIONS.items())
    return [*_TOP, *(f"{section}.{key}" for section, keys in listed for key in keys)]


def _unknown(key: str, table: Table) -> ValueError:
    paths = _paths(table)
    ends = {path.rpartition(".")[2]: path for path in reversed(paths)}
    hint = suggest(key.rpartition(".")[2], ends)
    hint = re.sub(r"'(\w+)'", lambda found: repr(ends[found[1]]), hint) or suggest(key, SECTIONS)
    return ValueError(f"There is no setting {key!r}.{hint}")


def _check(table: Table) -> None:
    for name, section in table.items():
        if name not in (*_TOP, *SECTIONS):
            raise _unknown(name, table)
        if name in SECTIONS and not isinstance(section, dict):
            first = next(iter(SECTIONS[name] or ["lam"]))
            raise ValueError(f"{name} must be a table: write [{name}], and under it {first} = ...")
        for key in section if SECTIONS.get(name) else ():
            if f"{name}.{key}" not in _paths(table):
                raise _unknown(f"{name}.{key}", table)
    for needed in ("objective", "model.name", "data.source"):
        section, _, key = needed.rpartition(".")
        if key not in (table.get(section, {}) if section else table):
            raise ValueError(
                f"The settings lack {needed}. `fastrobust recipes NAME` shows a whole file."
            )


def _override(table: Table, text: str) -> str:
    """Apply it, and return its key in full."""
    key, sign, value = (part.strip() for part in text.partition("="))
    if not sign:
        raise ValueError(f"An override is key=value, such as lam=0.3, but got {text!r}.")
    key, paths = {"model": "model.name", "data": "data.source"}.get(key, key), _paths(table)
    if key not in (*_TOP, "evaluate") and key.split(".")[0] not in SECTIONS:
        homes = (path.split(".")[0] for path in paths if path.endswith("." + key.split(".")[0]))
        key = f"{next(homes, '')}.{key}"
    if key != "evaluate" and ".".join(key.split(".")[:2]) not in paths:
        raise _unknown(key.lstrip("."), table)
    *sections, last = key.split(".", 2)
    for section in sections:
        if not isinstance(table := table.setdefault(section, {}), dict):
            raise ValueError(f"{key} cannot be set by itself, since {section} is no table.")
    if value.lower() == "none":
        table.pop(last, None)
        return key
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        parsed = value
    table[last] = value if last in _TEXT and not isinstance(parsed, str | list | dict) else parsed
    return key


@dataclass(frozen=True)
class Config:
    """`points` are the overrides that make it another training run."""

    table: Table
    points: list[str]

    @classmethod
    def of(cls, name: str, overrides: Sequence[str]) -> "Config":
        try:
            table = tomllib.loads(_text(name))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise ValueError(
                f'{name} is not TOML in UTF-8: {error}. Text and fractions need quotes: "8/255".'
            ) from None
        for section in SECTIONS.keys() & table.keys():
            if not isinstance(table[section], dict):
                _check(table)
        keys = {text: _override(table, text) for text in overrides}
        _check(table)
        return cls(table, sorted(text for text, key in keys.items() if not _ASIDE.match(key)))

    @property
    def values(self) -> Table:
        return {name: expressions.plain(v) for name, v in self.table.get("values", {}).items()}

    def build(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self.build(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.build(item) for item in value]
        return expressions.read(value, self.values) if isinstance(value, str) else value

    def section(self, name: str) -> Table:
        def read(key: str, value: Any) -> Any:
            if key in _OBJECTS:
                return self.build(value)
            return value if key in _TEXT else expressions.plain(value, self.values)

        return {key: read(key, value) for key, value in self.table.get(name, {}).items()}
