"""What the commands `train` and `report` do."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import fastrobust as fr
from fastrobust.cli.config import Config
from fastrobust.cli.subjects import Data, Model
from fastrobust.data.sets import NAMED
from fastrobust.evaluation.evaluate import check_request
from fastrobust.files import digest
from fastrobust.team import everyone
from fastrobust.training.loop import place

EVALUATION = "evaluation"
SEED = re.compile(r"[-_,/]?(train\.)?seed[-_=]?\d+")


def usual_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def usual_folder(name: str, points: Sequence[str]) -> Path:
    """Each point of a sweep has its own."""
    whole = ",".join([Path(name).stem if name.endswith(".toml") else Path(name).name, *points])
    safe = re.sub(r"[^\w.,=+-]", "_", whole)[:150]
    return Path("runs", safe if safe == whole else f"{safe},{digest(SEED.sub('', whole))[:6]}")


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
