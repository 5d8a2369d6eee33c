"""Finds the row of a paper's table that a run stands for, and what its figures were measured by."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from fastrobust.cli import catalogue, expressions
from fastrobust.cli.catalogue import Table
from fastrobust.cli.config import Config
from fastrobust.evaluation.request import fingerprint, text_of
from fastrobust.evaluation.suites import suite_for

_DEFENCE = {"domains", "baseline"}  # Values that tell REx's defences apart, beside the objective.


def read_table(name: str) -> Table:
    """Its `rows` have, for each recipe with its overrides, the published figures as text."""
    table = catalogue.read("table", name)
    rows = table.get("rows")
    rows = dict.fromkeys(map(str, rows), "") if isinstance(rows, list) else rows
    if not rows or not all(row.strip() and isinstance(text, str) for row, text in rows.items()):
        raise ValueError(f'{name} needs a list of runs: rows = ["atvr-mnist lam=0", ...].')
    return {"description": name, **table, "rows": rows}


def words(table: Table, row: str) -> list[str]:
    """The recipe, and then its overrides."""
    recipe, *overrides = shlex.split(row)
    return [recipe, *[f"protocol={table.get('protocol')}"] * ("protocol" in table), *overrides]


def flat(table: Table) -> Table:
    """The settings that shape the trained model, by their full keys."""
    found = {"objective": "".join(str(table["objective"]).split())}
    for section in ("values", "model", "data", "train"):
        found |= {f"{section}.{k}": expressions.plain(v) for k, v in table.get(section, {}).items()}
    aside = (
        "data.root",
        "train.seed",
        "train.device",
        "train.save_seconds",
        "train.checkpoint_every",
    )
    return {key: value for key, value in found.items() if key not in aside}


def differences(first: Table, second: Table) -> list[str]:
    one, other = flat(first), flat(second)
    return [key for key in one | other if one.get(key) != other.get(key)]


def _rows(
    config: Config, tables: Sequence[Table]
) -> Iterator[tuple[Table, str, Config, list[str]]]:
    """Those with this objective, model and data, each with the settings that differ."""
    defining = {f"values.{name}" for name in config.used(config.table["objective"]) | _DEFENCE}
    defining -= {"values.authors"}
    used = config.used(config.table.get("train")) - {"authors"}
    training = ("train.", *(f"values.{name}" for name in used))
    for table in tables:
        for row, figures in table["rows"].items():
            if figures and table.get("protocol") == config.table["protocol"]:
                recipe, *overrides = words(table, row)
                theirs = Config.of(recipe, overrides)
                odd = differences(config.table, theirs.table)
                if all(key.startswith(("train.", "values.")) for key in odd) and not defining & {
                    *odd
                }:
                    yield table, row, theirs, [key for key in odd if key.startswith(training)]


def _columns(config: Config) -> Table:
    """For each, the threats of its union, and the stage of AutoAttack that it stops after."""
    found: Table = {}
    for name, column in config.protocol.get("columns", {}).items():
        column = column if isinstance(column, dict) else {"threats": column}
        threats = list(column["threats"])
        if "seen" in column:
            seen = config.values.get("domains", ())
            threats = [threat for threat in threats if (threat in seen) == column["seen"]]
        found[name] = {"threats": threats, "stage": column.get("stage")}
    return found


def _attacks(config: Config) -> Table:
    """What a report's column holds if it followed this config."""
    evaluation, found = config.table["evaluate"], {}
    for name, text in evaluation["threats"].items():
        try:
            attack = config.build(text)
        except OSError:  # It needs weights that are not here, so they were not used.
            continue
        suite = suite_for(attack, evaluation.get("suite", "fast"))
        found[name] = [text_of(attack), fingerprint(attack), [suite] * bool(suite)]
    return found


def paper_of(config: Config, samples: int, table: Table | None = None) -> Table:
    """The protocol's columns and, if this model is in a table, that row. All are plain values.

    Args:
        samples: How many the test data has.
        table: Where to look before the packaged tables of single runs.
    """
    if not (columns := _columns(config)):
        return {}
    packaged = (each for each in map(read_table, catalogue.texts("table")) if "seeds" not in each)
    rows = _rows(config, [*filter(None, [table]), *packaged])
    if (row := min(rows, key=lambda row: len(row[3]), default=None)) is None:
        return {"columns": columns}
    table, command, theirs, odd = row
    figures, own = table["rows"][command].split(), "authors" in config.needed
    if len(figures) != len(columns):
        raise ValueError(f"The row {command!r} needs a figure or - for each of {list(columns)}.")
    evaluation: dict[str, Any] = theirs.table["evaluate"]
    return {
        "columns": columns,
        "source": table["description"].partition(":")[0],
        "row": command,
        "runs": len(table.get("seeds", [0])),
        "figures": {
            name: [float(part) / 100 for part in figure.split("±")]
            for name, figure in zip(columns, figures, strict=True)
            if figure != "-"
        },
        "samples": evaluation.get("limit", samples),
        "precision": evaluation.get("precision"),
        "attacks": _attacks(theirs),
        "trained_otherwise": odd,
        "as_the_authors": not own or config.values["authors"] is True,
        "notes": theirs.protocol.get("notes", []),
    }
