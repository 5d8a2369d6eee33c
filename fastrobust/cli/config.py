"""A run's settings: a recipe or a TOML file, with what it extends and with overrides."""

import inspect
import re
import tomllib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import fastrobust as fr
from fastrobust.checks import suggest
from fastrobust.cli import catalogue, expressions
from fastrobust.cli.catalogue import Table
from fastrobust.cli.subjects import Data, Model


def _keywords(function: Callable, *others: str) -> list[str]:
    names = inspect.signature(function).parameters
    return [name for name in names if name not in ("model", "data", "out", "verbose", *others)]


_TOP = "description", "extends", "protocol", "objective"
SECTIONS: dict[str, Collection[str] | None] = {
    "values": None,
    "model": _keywords(Model),
    "data": _keywords(Data),
    "train": _keywords(fr.train, "objective"),
    "evaluate": _keywords(fr.evaluate),
}
_TRAINING = "objective", "model", "data", "train"
_OBJECTS = "threats", "validation_threats", "unseen", "callbacks"  # Their text is an expression.
_ASIDE = re.compile(
    r"(evaluate|protocol)\b|data\.root$|train\.(device|save_seconds|checkpoint_every)$"
)
_TEXT = "name", "weights", "source", "test", "root", "freeze", "groups"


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


def _check_whole(table: Table) -> None:
    for needed in ("objective", "model.name", "data.source"):
        section, _, key = needed.rpartition(".")
        if key not in (table.get(section, {}) if section else table):
            raise ValueError(
                f"The settings lack {needed}. `fastrobust recipes NAME` shows a whole file."
            )


def _follow(table: Table, name: Any) -> None:
    """Evaluate by a protocol, in place of any evaluation so far. Its values are defaults."""
    if name == "none":
        for key in ("protocol", "evaluate"):
            table.pop(key, None)
        return
    protocol = catalogue.read("protocol", name)
    _check({key: protocol.get(key, {}) for key in ("values", "evaluate")})
    table["values"] = protocol.get("values", {}) | table.get("values", {})
    table |= {"protocol": name, "evaluate": protocol.get("evaluate", {})}


def _inherited(name: str, chain: Sequence[str] = ()) -> Table:
    """A file's keys replace those of the file that it extends, within each section."""
    if name in chain:
        raise ValueError(f"{name} extends itself: {' extends '.join([*chain, name])}.")
    own = catalogue.read("recipe", name)
    _check(own)
    table = _inherited(own.pop("extends"), [*chain, name]) if "extends" in own else {}
    if "protocol" in own:
        _follow(table, own["protocol"])
    for key, value in own.items():
        if key in SECTIONS:
            merged = table.get(key, {}) | value
            table[key] = {k: v for k, v in merged.items() if v != "none"}
        else:
            table[key] = value
    return {key: value for key, value in table.items() if value != "none"}


def key_of(override: str) -> str:
    return override.partition("=")[0].strip()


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
    if key == "extends":
        raise ValueError("extends belongs in a file. Name the other recipe in place of this one.")
    if key == "protocol":
        _follow(table, "none" if value.lower() == "none" else value)
        return key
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
        table = _inherited(name)
        ordered = sorted(overrides, key=lambda text: key_of(text) != "protocol")
        keys = {text: _override(table, text) for text in ordered}
        _check(table)
        _check_whole(table)
        config = cls(table, [])
        for key in keys.values():
            if key.startswith("values.") and key.split(".")[1] in {*config.values} - config.needed:
                raise ValueError(
                    f"Nothing in these settings uses {key}, so it would have no effect."
                )
        trained = config.used(*(table.get(part) for part in _TRAINING))
        aside = {f"values.{key}" for key in config.protocol.get("values", {}).keys() - trained}
        config.points.extend(
            sorted(text for text, key in keys.items() if not (key in aside or _ASIDE.match(key)))
        )
        return config

    @cached_property
    def protocol(self) -> Table:
        return (
            catalogue.read("protocol", self.table["protocol"]) if "protocol" in self.table else {}
        )

    @cached_property
    def values(self) -> expressions.Values:
        return expressions.Values(self.table.get("values", {}))

    @property
    def needed(self) -> set[str]:
        return self.used(*(self.table.get(part) for part in (*_TRAINING, "evaluate")))

    def used(self, *settings: Any) -> set[str]:
        """The values that these settings name, and those that they name in turn."""
        given, found, due = self.table.get("values", {}), set[str](), list(settings)
        while due:
            if isinstance(item := due.pop(), dict | list):
                due += item.values() if isinstance(item, dict) else item
            elif isinstance(item, str):
                new = (expressions.names_in(item) & given.keys()) - found
                found |= new
                due += [given[name] for name in new]
        return found

    def build(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self.build(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.build(item) for item in value]
        return expressions.read(value, self.values) if isinstance(value, str) else value

    def section(self, name: str) -> Table:
        def read(key: str, value: Any) -> Any:
            if key in _OBJECTS or (key == "scheduler" and "(" in str(value)):
                return self.build(value)
            return value if key in _TEXT else expressions.plain(value, self.values)

        return {key: read(key, value) for key, value in self.table.get(name, {}).items()}
