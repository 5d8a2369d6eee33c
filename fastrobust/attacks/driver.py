"""Runs a set of searches on a model: their restarts, their noise and the choice of result."""

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrobust.attacks.ascent import ascend, shares_lanes, tables
from fastrobust.attacks.goals import Misclassify
from fastrobust.attacks.job import Found, Job, Procedure, Search, inner_layers
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.network import Network, searching
from fastrobust.engine.rewrite import Forward
from fastrobust.engine.tape import predict
from fastrobust.ops.noise import row_keys
from fastrobust.threats.lpips import LPIPS, for_model, held


def _clean_jobs(jobs: dict[int, Job]) -> dict[int, Job]:
    """The clean image is a candidate too, and a random start may never pass through it."""
    return {
        n: Job(
            Misclassify(job.goal.loss, job.goal.targeted),
            job.threat,
            0,
            random_start=False,
            penalized=job.penalized,
        )
        for n, job in jobs.items()
        if job.keep == "best" and job.random_start and isinstance(job.goal, Misclassify)
    }


def _logits(forward: Forward, samples: Sequence[Tensor], shared: Sequence[Tensor]) -> list[Tensor]:
    return [predict(forward, samples[0])]


def _attempt(
    network: Network,
    jobs: dict[int, Job],
    batch: Sequence[Tensor],
    seeds: Sequence[int],
    positions: Tensor,
    restart: int,
) -> dict[int, Found]:
    """One start of each job. `jobs` and the result are keyed by the job's number in the search."""
    order = sorted(jobs, key=lambda n: (not shares_lanes(jobs[n]), -jobs[n].iterates))
    ordered, x = [jobs[n] for n in order], batch[0]
    streams = [(seeds[n], lane) for n in order for lane in range(jobs[n].lanes)]
    keys = torch.stack([row_keys(seed, positions, lane, restart) for seed, lane in streams], 1)
    inputs = keys, *tables(ordered, x[0].numel())
    keys, *numbers = (t.to(x.device, non_blocking=True) for t in inputs)
    reuses = any(job.lanes > job.goal.lanes for job in ordered) and network.reuses_rows(x)
    recordable = all(job.recordable for job in ordered)
    key = (reuses, *(job.structure for job in ordered)) if recordable else None
    loop = partial(ascend, ordered, network.layers, reuses)
    parts = network.run(loop, key, len(streams), [*batch, keys], numbers)
    size = len(Found._fields)
    return {n: Found(*parts[i * size : (i + 1) * size]) for i, n in enumerate(order)}


def _prepared(
    each: Search, classifier: Classifier, x: Tensor, train_mode: bool, stack: ExitStack
) -> Search:
    """A search in LPIPS gets its feature network, for as long as `stack` is open."""
    if not isinstance(threat := getattr(each, "threat", None), LPIPS):
        return each
    own: Any = for_model(threat, classifier)
    if type(own) is LPIPS:
        own = stack.enter_context(held(own, x, each.passes, train_mode))
    return replace(each, threat=own)  # type: ignore[type-var]


def search(
    classifier: Classifier,
    x: Tensor,
    searches: Sequence[Search],
    seed: int | Sequence[int],
    y: Tensor | None = None,
    target: Tensor | None = None,
    positions: Tensor | None = None,
    train_mode: bool = False,
    scale: Tensor | None = None,
) -> list[Found]:
    """Run searches on checked pixels. Each starts from the noise that it would alone.

    Args:
        seed: One for each search, or the first of consecutive ones.
        positions: Each sample's place in its data set, which keys its noise. On the CPU.
        scale: As in `Samples`.
    """
    seeds = range(seed, seed + len(searches)) if isinstance(seed, int) else seed
    y = x.new_zeros(len(x), dtype=torch.long) if y is None else y
    positions = torch.arange(len(x), device="cpu") if positions is None else positions
    layers, passes = inner_layers(searches), sum(each.passes for each in searches)
    best: dict[int, Found] = {}
    with ExitStack() as stack:
        network = stack.enter_context(
            searching(classifier, x, layers, passes, seeds[0], train_mode)
        )
        searches = [_prepared(each, classifier, x, train_mode, stack) for each in searches]
        jobs = {n: job for n, job in enumerate(searches) if isinstance(job, Job)}
        runs = (job.attempts(math.prod(network.facts.output)) for job in jobs.values())
        rounds = [
            {n: job for n, job in zip(jobs, due, strict=True) if job}
            for due in itertools.zip_longest(*runs)
        ]
        clean = y
        if any(job.goal.needs_clean for due in rounds for job in due.values()):
            (clean,) = network.run(_logits, "logits", 1, [x], [])
        batch = (
            x,
            y,
            y if target is None else target,
            clean,
            x.new_ones(len(x)) if scale is None else scale,
        )
        for restart, due in enumerate(filter(None, [*rounds, _clean_jobs(jobs)])):
            for n, found in _attempt(network, due, batch, seeds, positions, restart).items():
                best[n] = best[n].better(found) if n in best else found
        for n, procedure in enumerate(searches):
            if isinstance(procedure, Procedure):
                best[n] = procedure.run(network, x, y, row_keys(seeds[n], positions, 0, 0))
    return [best[n] for n in range(len(searches))]
