"""The one search loop. It runs any mix of jobs as lanes of one batch, a network pass per step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fastrobust.attacks.job import Found, Job
from fastrobust.attacks.lagrangian import SurfaceLanes
from fastrobust.attacks.lanes import Lanes, LpLanes, Rule, lp_table, part
from fastrobust.attacks.rendered import FlowLanes, LatticeLanes, Rendered, ThreatLanes
from fastrobust.engine.rewrite import Forward
from fastrobust.engine.tape import Pass, Tape
from fastrobust.engine.taps import Layer
from fastrobust.threats import ReColor, StAdv
from fastrobust.threats.lp import is_fused
from fastrobust.threats.lpips import Held


def _lanes_for(job: Job) -> Callable[[Tensor, Tensor, Job], Lanes]:
    """By the threat's exact type, since a subclass may have changed the set."""
    kind = type(job.threat)
    if kind is ReColor and job.rule != "two_sided":
        return LatticeLanes
    return FlowLanes if kind is StAdv else SurfaceLanes if kind is Held else ThreatLanes


class Samples(NamedTuple):
    """A batch under search.

    Attributes:
        clean: The clean images' logits, if a goal needs them.
        keys: The noise's keys (N, lanes, 2), for the jobs in order.
        scale: Each sample's factor on the radii and steps of plain lp ascent.
    """

    x: Tensor
    y: Tensor
    target: Tensor
    clean: Tensor
    scale: Tensor
    keys: Tensor


def shares_lanes(job: Job) -> bool:
    """Whether it is plain lp ascent. Such jobs must come first, the longest first."""
    return is_fused(job.threat) and not isinstance(job, Rule)


def tables(jobs: Sequence[Job], width: int) -> list[Tensor]:
    """The jobs' numbers, on the CPU."""
    own = [job.table(width) for job in jobs if isinstance(job, Rule)]
    return [lp_table([job for job in jobs if shares_lanes(job)], width), *own]


@dataclass
class _Run:
    """A job under way, in `rows` of its lanes. `slopes` are what their moves returned."""

    job: Job
    lanes: Lanes
    rows: slice
    y: Tensor
    target: Tensor
    moved: Tensor
    score: Tensor | None = None
    found: Found | None = None
    slopes: list[Tensor] = field(default_factory=list)

    def _by_sample(self, values: Tensor) -> Tensor:
        return values[self.rows].detach().unflatten(0, (self.job.goal.lanes, -1)).transpose(0, 1)

    def _here(self, score: Tensor, success: Tensor) -> Found:
        parameter = self._by_sample(self.lanes.parameter)
        drawn = isinstance(self.lanes, Rendered)
        image = self._by_sample(self.lanes.render(self.rows.stop)) if drawn else parameter
        return Found(parameter, image, score, success, self.moved)

    def observe(self, step: int, values: Tensor) -> Tensor | None:
        """Score the latest pass. If it held several candidates, keep the best and give its rows."""
        job, copies = self.job, self.lanes.candidates
        if not (job.watches or job.counts(step)):
            return None
        labels = (_join([t] * copies) for t in (self.y, self.target))
        score, success = self.lanes.rate(*job.goal.measure(values, *labels))
        if copies == 1:
            self.score = score
            if job.counts(step):
                self._record(self._here(score, success))
            return None
        samples, points = torch.arange(len(self.y), device=score.device), self.lanes.parameter
        table, wins = score.view(copies, -1), success.view(copies, -1)
        chosen = shown = table.argmax(0) * len(samples) + samples
        self.lanes.keep(chosen)
        if job.keep == "best":  # A candidate that succeeds counts, even if it is not followed.
            shown = table.where(wins | ~wins.any(0), -torch.inf).argmax(0) * len(samples) + samples
        if job.counts(step):
            point = points.index_select(0, shown)
            self._record(Found.of(point, score[shown], success[shown], self.moved))
        return chosen

    def _record(self, here: Found) -> None:
        self.found = self.found.better(here) if self.found else here

    def finish(self) -> None:
        assert self.found
        if self.slopes:
            self.moved = torch.cat(self.slopes).view(-1, len(self.y)).any(0)
        unseen = self.job.iterates == self.job.steps
        found = self._here(self.found.score, self.found.success) if unseen else self.found
        parameter = self.lanes.allowed(found.parameter)
        image = parameter if found.image is found.parameter else found.image
        self.found = Found(parameter, image, found.score, found.success, self.moved)


def _begin(jobs: Sequence[Job], samples: Samples, numbers: Sequence[Tensor]) -> list[_Run]:
    x, y, keys = samples.x, samples.y, samples.keys.transpose(0, 1).flatten(0, 1)
    table, own = numbers[0], iter(numbers[1:])
    shared = (
        LpLanes(x, keys[: table.shape[1] * len(x)], table, samples.scale)
        if table.shape[1]
        else None
    )
    runs, first = [], 0
    for job in jobs:
        rows = slice(first, first := first + job.lanes * len(x))
        lanes: Lanes
        if shared and shares_lanes(job):
            lanes = shared
        else:
            mine, rows = keys[rows], slice(0, job.goal.lanes * len(x))
            lanes = (
                job.begin(x, mine, next(own))
                if isinstance(job, Rule)
                else _lanes_for(job)(x, mine, job)
            )
        target = job.goal.aim(y, samples.target, samples.clean)
        runs.append(_Run(job, lanes, rows, y, target, torch.zeros_like(y, dtype=torch.bool)))
    return runs


def _join(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


def _observe(
    step: int, runs: Sequence[_Run], layers: Sequence[Layer], latest: Pass
) -> tuple[list[Tensor | None], Tensor | None]:
    """Show each run its part of a pass. Return each output's ascent, and its rows if not all."""
    outputs, first = dict(zip((None, *layers), latest.outputs, strict=True)), 0
    ascents: list[tuple[Layer, Tensor]] = []
    spans: list[Tensor | range] = []
    for run in runs:
        goal, span = run.job.goal, run.lanes.candidates * (run.rows.stop - run.rows.start)
        values = part(outputs[goal.layer], first, first + span)
        chosen = run.observe(step, values)
        values = values if chosen is None else values[chosen]
        moving = step < run.job.steps
        up = goal.ascent(values, run.y, run.target) if moving else torch.zeros_like(values)
        ascents.append((goal.layer, run.lanes.weigh(up, values)))
        spans.append(range(first, first + span) if chosen is None else first + chosen)
        first += span

    def ascent(layer: Layer, output: Tensor) -> Tensor | None:
        if all(own != layer for own, _ in ascents):
            return None
        shape = output.shape[1:]
        return _join([up if own == layer else up.new_zeros(len(up), *shape) for own, up in ascents])

    rows, device = None, latest.images.device
    if not all(isinstance(span, range) for span in spans):
        listed = (
            torch.arange(s.start, s.stop, device=device) if isinstance(s, range) else s
            for s in spans
        )
        rows = _join(list(listed))
    return [ascent(*item) for item in outputs.items()], rows


def ascend(
    jobs: Sequence[Job],
    layers: Sequence[Layer],
    reuses: bool,
    forward: Forward,
    samples: Sequence[Tensor],
    numbers: Sequence[Tensor],
) -> list[Tensor]:
    """Run jobs from start to finish without waiting for the device. Return each `Found`, flat.

    Args:
        reuses: As for `Tape`.
        numbers: The jobs' `tables`.
    """
    runs, tape = _begin(jobs, Samples(*samples), numbers), Tape(forward, reuses)
    for step in range(max(job.iterates for job in jobs)):
        live = [run for run in runs if step < run.job.iterates]
        blocks = {run.lanes: run.rows.stop for run in live}
        latest = tape.forward(_join([lanes.render(count) for lanes, count in blocks.items()]))
        ascents, rows = _observe(step, live, layers, latest)
        if moving := [run for run in live if step < run.job.steps]:
            whole = tape.gradient(latest, ascents, rows)
            grads = whole.split(list(blocks.values())) if len(blocks) > 1 else [whole]
            scores = {run.lanes: run.score for run in moving}
            moved = {
                lanes: lanes.move(step, grad, scores[lanes])
                for lanes, grad in zip(blocks, grads, strict=True)
                if lanes in scores
            }
            for run in moving:
                run.slopes.append(part(moved[run.lanes], run.rows.start, run.rows.stop))
        del latest  # Its memory serves the next pass.
        for run in live:
            if step + 1 == run.job.iterates:
                run.finish()
    return [value for run in runs for value in run.found or ()]
