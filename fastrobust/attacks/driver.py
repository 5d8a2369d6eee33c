"""The one search loop. It runs any mix of jobs as lanes of one batch, a network pass per step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fastrobust.attacks.goals import Misclassify
from fastrobust.attacks.job import Found, Job, inner_layers
from fastrobust.attacks.lanes import LpLanes, ThreatLanes, lp_table
from fastrobust.engine.classifier import Classifier
from fastrobust.engine.network import Network, searching
from fastrobust.engine.rewrite import Forward
from fastrobust.engine.taps import Layer
from fastrobust.ops.noise import row_keys
from fastrobust.threats.lp import is_fused


@dataclass
class _Run:
    """A job under way, in `rows` of its lanes."""

    job: Job
    lanes: LpLanes | ThreatLanes
    rows: slice
    moved: Tensor
    found: Found | None = None

    def _by_sample(self, values: Tensor) -> Tensor:
        return values[self.rows].detach().unflatten(0, (self.job.goal.lanes, -1)).transpose(0, 1)

    def here(self, score: Tensor, success: Tensor) -> Found:
        parameter = self._by_sample(self.lanes.parameter)
        fused = isinstance(self.lanes, LpLanes)
        image = parameter if fused else self._by_sample(self.lanes.render(self.rows.stop))
        return Found(parameter, image, score, success, self.moved)

    def record(self, score: Tensor, success: Tensor) -> None:
        if (penalty := self.lanes.penalty()) is not None:
            score = score - self._by_sample(penalty).sum(1)
        here = self.here(score, success)
        self.found = self.found.better(here) if self.found else here

    def finish(self) -> Found:
        assert self.found
        unseen = self.job.iterates == self.job.steps
        found = self.here(self.found.score, self.found.success) if unseen else self.found
        return found._replace(moved=self.moved)


def _begin(jobs: Sequence[Job], x: Tensor, keys: Tensor, table: Tensor) -> list[_Run]:
    keys, fused_rows = keys.transpose(0, 1).flatten(0, 1), table.shape[1] * len(x)
    shared = LpLanes(x, keys[:fused_rows], table) if fused_rows else None
    runs, first = [], 0
    for job in jobs:
        rows = slice(first, first + job.goal.lanes * len(x))
        still = x.new_zeros(len(x), dtype=torch.bool)
        if shared and is_fused(job.threat):
            runs.append(_Run(job, shared, rows, still))
        else:
            runs.append(
                _Run(job, ThreatLanes(x, keys[rows], job), slice(0, rows.stop - first), still)
            )
        first = rows.stop
    return runs


def _gradient(ascents: list[tuple[Tensor, Tensor]], images: Tensor) -> Tensor:
    """The images' gradient, from pairs of an output and its own gradient."""
    ascents = [(output, ascent) for output, ascent in ascents if output.requires_grad]
    if not ascents:  # The model has cut its output off from its input.
        return torch.zeros_like(images)
    outputs, starts = zip(*ascents, strict=True)
    return torch.autograd.grad(outputs, images, starts, materialize_grads=True)[0]


def _ascend(
    jobs: Sequence[Job],
    layers: Sequence[Layer],
    forward: Forward,
    samples: Sequence[Tensor],
    shared: Sequence[Tensor],
) -> list[Tensor]:
    """Run jobs from start to finish without waiting for the device. Return each `Found`, flat."""
    x, y, target, keys = samples
    runs = _begin(jobs, x, keys, shared[0])
    results: dict[int, Found] = {}
    for step in range(max(job.iterates for job in jobs)):
        live = [run for run in runs if step < run.job.iterates]
        blocks = {run.lanes: run.rows.stop for run in live}
        rendered = [lanes.render(count) for lanes, count in blocks.items()]
        images = torch.cat(rendered) if len(rendered) > 1 else rendered[0]
        images = images.detach().requires_grad_()
        outputs = dict(zip((None, *layers), forward(images), strict=True))
        ascents, first = [], 0
        for run in live:
            goal, stop = run.job.goal, first + run.job.goal.lanes * len(x)
            output, first = outputs[goal.layer][first:stop].float(), stop
            if run.job.counts(step):
                run.record(*goal.measure(output.detach(), y, target))
            if step < run.job.steps:
                ascents.append((output, goal.ascent(output.detach(), y, target)))
        if ascents:
            grads = _gradient(ascents, images).split(list(blocks.values()))
            moving = [run for run in live if step < run.job.steps]
            moved = {
                lanes: lanes.move(step, grad)
                for lanes, grad in zip(blocks, grads, strict=True)
                if any(run.lanes is lanes for run in moving)
            }
            for run in moving:
                run.moved = run.moved | moved[run.lanes][run.rows].view(-1, len(x)).any(0)
        results |= {id(run): run.finish() for run in live if step + 1 == run.job.iterates}
    return [part for run in runs for part in results[id(run)]]


def _clean_jobs(jobs: Sequence[Job]) -> dict[int, Job]:
    """The clean image is a candidate too, and a random start may never pass through it."""
    return {
        n: Job(job.goal, job.threat, steps=0, random_start=False)
        for n, job in enumerate(jobs)
        if job.keep == "best" and job.random_start and isinstance(job.goal, Misclassify)
    }


def _attempt(
    network: Network,
    jobs: dict[int, Job],
    batch: Sequence[Tensor],
    seed: int,
    positions: Tensor,
    restart: int,
) -> dict[int, Found]:
    """One start of each job. `jobs` and the result are keyed by the job's number in the search."""
    order = sorted(jobs, key=lambda n: (not is_fused(jobs[n].threat), -jobs[n].iterates))
    ordered, x = [jobs[n] for n in order], batch[0]
    fused = [job for job in ordered if is_fused(job.threat)]
    streams = [(n, lane) for n in order for lane in range(jobs[n].goal.lanes)]
    keys = torch.stack([row_keys(seed + n, positions, lane, restart) for n, lane in streams], 1)
    keys, table = (t.to(x.device, non_blocking=True) for t in (keys, lp_table(fused, x[0].numel())))
    structure = tuple(job.structure for job in ordered) if len(fused) == len(jobs) else None
    ascend = partial(_ascend, ordered, network.layers)
    parts = network.run(ascend, structure, len(streams), [*batch, keys], [table])
    size = len(Found._fields)
    return {n: Found(*parts[i * size : (i + 1) * size]) for i, n in enumerate(order)}


def search(
    classifier: Classifier,
    x: Tensor,
    jobs: Sequence[Job],
    seed: int,
    y: Tensor | None = None,
    target: Tensor | None = None,
    positions: Tensor | None = None,
    train_mode: bool = False,
) -> list[Found]:
    """Run jobs on checked pixels. Job n starts from the noise that it would alone with seed + n.

    Args:
        positions: Each sample's place in its data set, which keys its noise. On the CPU.
    """
    y = x.new_zeros(len(x), dtype=torch.long) if y is None else y
    batch = x, y, y if target is None else target
    positions = torch.arange(len(x), device="cpu") if positions is None else positions
    layers = inner_layers(jobs)
    passes = sum(job.goal.lanes * job.iterates * job.restarts for job in jobs)
    best: dict[int, Found] = {}
    restarts = range(max(job.restarts for job in jobs))
    rounds = [{n: job for n, job in enumerate(jobs) if r < job.restarts} for r in restarts]
    with searching(classifier, x, layers, passes, seed, train_mode) as network:
        for restart, due in enumerate(filter(None, [*rounds, _clean_jobs(jobs)])):
            for n, found in _attempt(network, due, batch, seed, positions, restart).items():
                best[n] = best[n].better(found) if n in best else found
    return [best[n] for n in range(len(jobs))]
