"""Accuracy on clean images, under each threat and under their unions."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastrobust.attacks.configured import Adversary
from fastrobust.checks import check_choice, check_count
from fastrobust.data.sources import Source
from fastrobust.engine import state
from fastrobust.engine.classifier import as_classifier
from fastrobust.evaluation.judge import Judge
from fastrobust.evaluation.protocol import weights_digest
from fastrobust.evaluation.report import Report
from fastrobust.evaluation.request import (
    Attacks,
    Groups,
    check_fit,
    check_groups,
    fingerprint,
    name_attacks,
    text_of,
)
from fastrobust.evaluation.sitting import Options, measure
from fastrobust.evaluation.storage import INDEX
from fastrobust.evaluation.suites import SUITES
from fastrobust.files import digest, owning
from fastrobust.team import ALONE, Team, everyone, those_who_ask


def check_request(
    model: nn.Module,
    data: Any,
    threats: Attacks,
    suite: str = "fast",
    groups: Groups | None = None,
    union_only: bool = False,
    limit: int | None = None,
    batch_size: int = 1,
    precision: str = "auto",
    **_: Any,
) -> tuple[dict[str, Adversary], dict[str, list[str]], Source]:
    """All that `evaluate` can refuse before it works. Return the attacks, groups and data."""
    attacks, classifier = name_attacks(threats), as_classifier(model)
    members = check_groups(groups, attacks, union_only)
    check_choice("suite", suite, SUITES)
    check_count("batch_size", batch_size)
    state.resolve_precision(precision, torch.device("cpu"))
    source = Source.of(classifier, data)
    if limit is not None:
        source = source.subset(slice(check_count("limit", limit)))
    with state.seeded(0, torch.device("cpu")):
        source.check_repeatable()
        check_fit(attacks, source)
    return attacks, members, source


def _stored(folder: Path | None) -> Report | None:
    return Report.load(folder) if folder and (folder / INDEX).exists() else None


def _team(distributed: bool | None, device: torch.device, call: Callable[[], dict]) -> Team:
    if distributed is None:
        return those_who_ask(device, lambda: digest(repr(call())))
    team = everyone(device) if distributed else ALONE
    if team.size > 1:
        team.check_agreed(call(), "evaluation")
    return team


def evaluate(
    model: nn.Module,
    data: Any,
    threats: Attacks,
    *,
    suite: str = "fast",
    groups: Groups | None = None,
    union_only: bool = False,
    limit: int | None = None,
    batch_size: int = 256,
    precision: str = "auto",
    out: str | os.PathLike | None = None,
    seed: int | None = None,
    examples: bool = True,
    distributed: bool | None = None,
    verbose: bool = True,
) -> Report:
    """Attack every sample under every threat, on the model's device.

    A break counts only once the model itself has misclassified the image in float32.

    Args:
        data: A pair of tensors or arrays, a Dataset or a DataLoader, read in data set order.
        threats: A threat or configured attack, a list of them, or a dict that names them.
        suite: What attacks a bare threat: ``"fast"``, or ``"autoattack"`` for the lp balls.
        groups: Unions to report, such as ``{"seen": ["linf"], "unseen": ["l1", "l2"]}``.
        union_only: Give each threat only the samples that the others left. That is quicker, and
            gives no accuracy but the union's.
        limit: Use only this many samples, from the start.
        precision: Of the searches: ``"fp32"``, ``"bf16"``, or ``"auto"`` for bf16 on a GPU.
        out: A folder for the report. A call with the same folder does only what is missing: the
            rest of an interrupted run, a new threat, or AutoAttack on the fast suite's survivors.
        seed: By default that of the report in `out`, or else one from the global generator.
        examples: Keep each sample's attacked image in the report.
        distributed: Whether several processes share the samples. By default they do if all of them
            make this same call.
        verbose: Show a progress bar on a terminal.
    """
    attacks, members, source = check_request(
        model, data, threats, suite, groups, union_only, limit, batch_size, precision
    )
    classifier, folder = source.classifier, None if out is None else Path(out).expanduser()
    precision = state.resolve_precision(precision, classifier.device or torch.device("cpu"))
    seed = None if seed is None else state.resolve_seed(seed)
    options = Options(suite, bool(union_only), bool(examples), folder, verbose)

    module, parallel = classifier.module, classifier.parallel is not None

    def call() -> dict[str, Any]:
        return {
            "weights": digest(*module.parameters()) if parallel else weights_digest(classifier),
            "data": source.summary(),
            "threats": [(name, text_of(each), fingerprint(each)) for name, each in attacks.items()],
            "settings": (replace(options, verbose=False), batch_size, precision, seed),
        }

    team = _team(distributed, classifier.device or torch.device("cpu"), call)
    with ExitStack() as stack:
        if parallel and team.size > 1:  # DDP would hand out the first's buffers at its next pass.
            stack.enter_context(state.buffers_restored(module))
            team.follow(module.buffers())
        team.from_leader(lambda: stack.enter_context(owning(folder)))
        stored = team.from_leader(lambda: _stored(folder))
        given = stored.protocol["seed"] if stored and seed is None else seed
        judge = Judge(
            source, batch_size, precision, team.from_leader(lambda: state.resolve_seed(given)), team
        )
        report = measure(judge, attacks, options, members, stored)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=2)
    return report
