"""What the command `train` does."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset

import fastrobust as fr
from fastrobust.cli.beside import Finished
from fastrobust.cli.catalogue import Table
from fastrobust.cli.config import Config
from fastrobust.cli.published import paper_of
from fastrobust.cli.subjects import Data, Model
from fastrobust.data.sets import NAMED
from fastrobust.data.sources import Source
from fastrobust.engine.classifier import as_classifier
from fastrobust.evaluation.evaluate import check_request
from fastrobust.files import digest
from fastrobust.team import everyone
from fastrobust.training.folder import History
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


def _data(config: Config, options: dict[str, Any], transform: Any) -> tuple[Data, Any]:
    """The training data. `options` get the validation data, where that is no plain fraction."""
    data, share = Data(**config.section("data")), options.get("validation")
    training = data.train(transform)
    if isinstance(share, str):
        options["validation"] = Data(share, None, data.root, data.size, data.grey).held_out(
            transform
        )
    elif data.random_crop and isinstance(share, float) and 0 < share < 1:
        generator = torch.Generator().manual_seed(options["seed"])
        order = torch.randperm(len(training), generator=generator).tolist()
        count, plain = round(share * len(order)), replace(data, random_crop=False).train(transform)
        options["validation"] = Subset(plain, order[:count])
        training = Subset(training, order[count:])
    return data, training


def train(config: Config, out: Path, table: Table | None = None) -> tuple[History, Finished | None]:
    """Everything that the evaluation needs is checked before the training starts.

    Args:
        table: Where to look for published figures, before the usual ones.
    """
    objective = config.build(config.table["objective"])
    options: dict[str, Any] = {"seed": 0, "device": usual_device(), **config.section("train")}
    model, transform = Model(**config.section("model")).build(True, options["seed"])
    team = everyone(place(model, options["device"]))
    if team.size > 1 and (named := Data(**config.section("data"))).source in NAMED:
        team.from_leader(
            lambda: len([named.train(transform), named.held_out(transform)])
        )  # Download.
    (data, training), evaluation = _data(config, options, transform), config.section("evaluate")
    if "evaluate" not in config.table:
        return fr.train(model, training, objective, out=out, **options), None
    evaluation = {"threats": {}, "seed": options["seed"], "distributed": True, **evaluation}
    test = data.held_out(transform, training.dataset if isinstance(training, Subset) else training)
    check_request(model, test, **evaluation)
    paper = paper_of(config, len(Source.of(as_classifier(model), test)), table)
    history = fr.train(model, training, objective, out=out, **options)
    report = fr.evaluate(model, test, out=out / EVALUATION, **evaluation)
    run = Finished(report, config.table, {config.table["protocol"]: paper} if paper else {})
    team.from_leader(lambda: run.save(out))
    return history, run
