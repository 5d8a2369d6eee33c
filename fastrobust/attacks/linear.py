"""The model linearised at a point: each rival class's gap, and that gap's gradient."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fastrobust.attacks.goals import pick, ranked_rivals
from fastrobust.engine.network import Network
from fastrobust.engine.rewrite import Forward
from fastrobust.engine.tape import Pass
from fastrobust.ops import rows

_CPU_ROWS = 96  # A CPU gains nothing from more rows than this in a backward pass.


def copies_for(network: Network, x: Tensor, rivals: int) -> int:
    """How many copies of `x` to pass forwards, so that a backward pass serves that many rivals."""
    capacity = min(network.capacity(x), _CPU_ROWS) if x.is_cpu else network.capacity(x)
    groups = -(-rivals // max(capacity // len(x), 1))
    return -(-rivals // groups) if network.facts.independent else 1


def boundaries(latest: Pass, y: Tensor, rivals: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For groups of the `rivals`' columns: the label's leads (G, N), and their slopes (G, N, D).

    The pass holds G copies of the images. The last group may overlap the one before.
    """
    logits, copies = latest.outputs[0][: len(y)], len(latest.images) // len(y)
    leads, labels = (pick(logits, y)[:, None] - logits.gather(1, rivals)).T, y.repeat(copies)
    for first in range(0, len(leads), copies):
        group = slice(start := min(first, len(leads) - copies), start + copies)
        ascent = torch.zeros_like(latest.outputs[0]).scatter_(1, labels[:, None], -1)
        ascent.scatter_(1, rivals.T[group].reshape(-1, 1), 1)
        slopes = latest.gradient([ascent], again=True).reshape(copies, len(y), -1)
        yield group, leads[group], slopes


def _nearest_rivals(
    network: Network,
    code: int,
    count: int,
    forward: Forward,
    samples: Sequence[Tensor],
    shared: Sequence[Tensor],
) -> list[Tensor]:
    x, y = samples
    copies = copies_for(network, x, count)
    latest = Pass(forward, torch.cat([x] * copies))
    rivals = ranked_rivals(latest.outputs[0][: len(x)], y)[:, :count]
    gaps, distances = x.new_empty(2, count, len(x))
    for group, leads, slopes in boundaries(latest, y, rivals):
        normals, gap = slopes.flatten(0, 1), leads.flatten().nan_to_num()
        moves, lengths = rows.to_plane(latest.images.detach().flatten(1), normals, gap, code)
        reached = (moves * normals).sum(1) >= 0.99 * gap
        gaps[group], distances[group] = leads, lengths.where(reached, torch.inf).view(copies, -1)
    order = distances.T.argsort(dim=1, stable=True)
    return [rivals.gather(1, order), gaps.T.gather(1, order)]


def nearest_rivals(network: Network, x: Tensor, y: Tensor, code: int, count: int) -> list[Tensor]:
    """The `count` likeliest wrong classes and their gaps, the nearest linear boundary first."""
    return network.run(partial(_nearest_rivals, network, code, count), None, 1, [x, y], [])
