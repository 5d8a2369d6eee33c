"""What the commands `train` and `report` do."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import fastrobust as fr
from fastrobust.cli.config import Config
from fastrobust.cli.subjects import Data, Model
from fastrobust.data.sets import NAMED
from fastrobust.evaluation.evaluate import check_request
from fastrobust.evaluation.storage import INDEX
from fastrobust.files import digest
from fastrobust.team import everyone
from fastrobust.training.loop import place

EVALUATION = "evaluation"
_SEED = re.compile(r"[-_,/]?(train\.)?seed[-_=]?\d+")


def usual_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def usual_folder(name: str, overrides: Sequence[str]) -> Path:
    """Each point of a sweep has its own. Where the data lies, or which device runs, is no point."""
    points = sorted(o for o in overrides if not re.match(r"(\w+\.)?(root|device)=|evaluate\b", o))
    whole = ",".join([Path(name).stem if name.endswith(".toml") else Path(name).name, *points])
    safe = re.sub(r"[^\w.,=+-]", "_", whole)[:150]
    return Path("runs", safe if safe == whole else f"{safe},{digest(_SEED.sub('', whole))[:6]}")


def train(config: Config, out: Path) -> tuple[list[dict[str, Any]], fr.Report | None]:
    """Everything that the evaluation needs is checked before the training starts."""
    objective = config.build(config.table["objective"])
    options: dict[str, Any] = {"seed": 0, "device": usual_device(), **config.section("train")}
    model, transform = Model(**config.section("model")).build(True, options["seed"])
    team = everyone(place(model, options["device"]))
    data = Data(**config.section("data"))
    if team.size > 1 and data.source in NAMED:  # One process downloads.
        team.from_leader(lambda: len([data.train(transform), data.held_out(transform)]))
    training, evaluation = data.train(transform), config.section("evaluate")
    if "evaluate" in config.table:
        evaluation = {"threats": {}, "seed": options["seed"], "distributed": True, **evaluation}
        test = data.held_out(transform, training)
        check_request(model, test, **evaluation)
    if data.random_crop and isinstance(options.get("validation"), float):
        raise ValueError("A share of randomly cropped images cannot validate. Set validation=none.")
    if isinstance(source := options.get("validation"), str):
        options["validation"] = Data(source, None, data.root, data.size, data.grey).held_out(
            transform
        )
    history = fr.train(model, training, objective, out=out, **options)
    if "evaluate" not in config.table:
        return history, None
    return history, fr.evaluate(model, test, out=out / EVALUATION, **evaluation)


def _report(folder: str, examples: bool) -> fr.Report:
    inner = Path(folder, EVALUATION)
    return fr.Report.load(inner if (inner / INDEX).exists() else folder, examples=examples)


def table(folders: Sequence[str], examples: bool) -> Any:
    """One report, or a row for each name. Folders that differ only in their seed share one."""
    if len(folders) == 1 and Path(folders[0]).exists():
        return _report(folders[0], examples)
    rows = defaultdict(list)
    for text in folders:
        splits = ((text[: m.start()], text[m.end() :]) for m in re.finditer("=", text))
        named = next((pair for pair in splits if Path(pair[1]).is_dir()), None)
        name, folder = named if named and not Path(text).exists() else (None, text)
        rows[name or _SEED.sub("", str(Path(folder)))].append(_report(folder, examples=False))
    short = {Path(name).name: reports for name, reports in rows.items()}
    automatic = all(Path(text).exists() for text in folders) and len(short) == len(rows)
    return fr.combine(short if automatic else rows)
