"""Accuracy on clean images, under each threat and under their union."""

import itertools
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fastrobust.attacks.configured import Adversary, Configured
from fastrobust.attacks.goals import misclassified
from fastrobust.checks import check_count
from fastrobust.data.sources import Source
from fastrobust.engine import state
from fastrobust.engine.classifier import as_classifier
from fastrobust.engine.inputs import hard
from fastrobust.engine.network import repeated
from fastrobust.engine.survey import Survey, forget_surveys, survey
from fastrobust.evaluation.report import Report
from fastrobust.evaluation.verdicts import Judge, Pool, describe, stages
from fastrobust.threats.base import check_threat_type

Attacks = Adversary | Sequence[Adversary] | Mapping[str, Adversary]

# Samples are attacked this many batches at a time, so that survivors still fill whole batches.
_POOL_BATCHES = 8
# With honest gradients, the last and widest search still breaks a few samples by chance.
_MISLED_SHARE = 0.05


def name_attacks(threats: Attacks) -> dict[str, Adversary]:
    """Check the threats, and name those that have no name by their repr."""
    if isinstance(threats, Mapping):
        named = dict(threats)
    else:
        listed: Any = threats if isinstance(threats, list | tuple) else [threats]
        named = {repr(attack): attack for attack in listed}
        if twins := [attack for attack in listed if named[repr(attack)] != attack]:
            raise ValueError(f"Two threats print as {twins[0]!r}. Name them in a dict.")
    for name, attack in named.items():
        if not isinstance(name, str):
            raise TypeError(f"A threat's name must be text, but got {name!r}.")
        if not isinstance(attack, Configured):
            check_threat_type(attack)
    return named


def _doubts(facts: Survey, logits: Tensor) -> list[str]:
    probabilities = (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-3).all()
    broken = not logits.amax(1).isfinite().all()
    signs = {
        "The model is random in eval mode. Each verdict rests on one draw, and gradients were not "
        "averaged, so these accuracies may be far too high.": facts.random,
        "The model's output for one image depends on the rest of its batch, so the verdicts "
        "depend on the batches.": not facts.independent,
        "The model returns probabilities, whose gradients vanish and weaken the attacks. "
        "Evaluate it without its last softmax.": probabilities,
        "The model returns NaN or infinity on clean images, which count as wrong.": broken,
    }
    return [message for message, seen in signs.items() if seen]


def _masking(blind: Counter[str], misled: Counter[str], samples: int) -> list[str]:
    signs = [
        (
            name,
            f"{count} images never had a usable gradient, and got at most a random search",
        )
        for name, count in blind.items()
        if count
    ]
    signs += [
        (name, f"{count} images withstood every local ascent but fell to a wider search")
        for name, count in misled.items()
        if count > max(_MISLED_SHARE * samples, 2)
    ]
    verdict = "That is a sign of masked gradients, so this accuracy may be far too high."
    return [f"Under {name!r}, {sign}. {verdict}" for name, sign in signs]


def measure(
    source: Source,
    attacks: dict[str, Adversary],
    batch_size: int,
    precision: str,
    seed: int,
    examples: bool = False,
    verbose: bool = False,
) -> Report:
    """`evaluate`, on checked arguments and without issuing the warnings."""
    classifier, pools = source.classifier, source.positions.split(_POOL_BATCHES * batch_size)
    correct: list[Tensor] = []
    robust: dict[str, list[Tensor]] = {name: [] for name in attacks}
    images: dict[str, list[Tensor]] = {name: [] for name in attacks if examples}
    doubts: dict[str, None] = {}
    blind: Counter[str] = Counter()
    misled: Counter[str] = Counter()
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(state.mode(classifier.module, training=False))
        stack.enter_context(state.buffers_restored(classifier.module))
        forget_surveys(classifier)
        stack.enter_context(state.seeded(seed, classifier.device or torch.device("cpu")))
        bar = tqdm(
            total=len(source) * len(attacks),
            unit="image",
            leave=False,
            disable=None if verbose else True,
        )
        stack.enter_context(bar)
        batches = source.read(source.positions.split(batch_size))
        for positions in pools:
            x, y = map(torch.cat, zip(*itertools.islice(batches, _POOL_BATCHES), strict=True))
            judge = Judge(
                classifier, batch_size, state.resolve_precision(precision, x.device), seed
            )
            y, logits = hard(y), judge.logits(x)
            doubts |= dict.fromkeys(_doubts(survey(classifier, x), logits))
            correct.append(~misclassified(logits, y).cpu())
            for name, attack in attacks.items():
                pool, ladder = Pool(judge, x, y, logits, positions), stages(attack, logits.shape[1])
                with repeated(len(ladder) * -(-len(source) // batch_size)):
                    pool.attack(attack, ladder)
                robust[name].append(pool.robust.cpu())
                blind[name] += int(pool.blind.sum())
                misled[name] += pool.misled
                if examples:
                    images[name].append(classifier.from_pixels(pool.examples).cpu())
                bar.update(len(x))
    return Report(
        torch.cat(correct),
        {name: torch.cat(parts) for name, parts in robust.items()},
        {name: torch.cat(parts) for name, parts in images.items()},
        {name: describe(attack, logits.shape[1]) for name, attack in attacks.items()},
        [*doubts, *_masking(blind, misled, len(source))],
        [name for name, a in attacks.items() if isinstance(a, Configured) and not a.threats],
    )


def evaluate(
    model: nn.Module,
    data: Any,
    threats: Attacks,
    *,
    limit: int | None = None,
    batch_size: int = 256,
    precision: str = "auto",
    seed: int | None = None,
    examples: bool = True,
    verbose: bool = True,
) -> Report:
    """Attack every sample under every threat, on the model's device.

    A break counts only once the model itself has misclassified the image in float32.

    Args:
        data: A pair of tensors or arrays, a Dataset or a DataLoader, read in data set order.
        threats: A threat or configured attack, a list of them, or a dict that names them.
        limit: Use only this many samples, from the start.
        precision: Of the searches: ``"fp32"``, ``"bf16"``, or ``"auto"`` for bf16 on a GPU.
        examples: Keep each sample's attacked image in the report.
        verbose: Show a progress bar on a terminal.
    """
    attacks, seed, classifier = (
        name_attacks(threats),
        state.resolve_seed(seed),
        as_classifier(model),
    )
    check_count("batch_size", batch_size)
    source = Source.of(classifier, data)
    if limit is not None:
        source = source.subset(slice(check_count("limit", limit)))
    with state.seeded(seed, torch.device("cpu")):
        source.check_repeatable()
    report = measure(source, attacks, batch_size, precision, seed, examples, verbose)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=2)
    return report
