"""How far a target threat's outputs reach beyond a source's (Dai et al., 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.analysis.losses import LIPSCHITZ
from fastrobust.analysis.result import Result, Row
from fastrobust.analysis.study import Batch, Study, search_for
from fastrobust.attacks.configured import Adversary
from fastrobust.attacks.goals import Distance
from fastrobust.checks import check_count
from fastrobust.engine.taps import Layer, check_layer
from fastrobust.evaluation.request import check_fit, name_attacks


@dataclass(frozen=True, repr=False, eq=False)
class Hausdorff(Result):
    """Each sample's estimate. Neither search is exact, so it may be too high or too low."""

    samples: Tensor
    on_logits: bool

    @property
    def value(self) -> float:
        return self.samples.mean().item()

    @property
    def loss_gap(self) -> float | None:
        """What the distance between logits allows the target's loss to exceed the source's by."""
        return LIPSCHITZ * self.value if self.on_logits else None

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        return ("distance", "loss gap", "samples"), [(self.value, self.loss_gap, len(self.samples))]

    def draw(self, figure: Any) -> None:
        (axes := figure.subplots()).ecdf(self.samples[self.samples.isfinite()].numpy())
        axes.set(xlabel="Hausdorff estimate", ylabel="Share of samples at or below")


def hausdorff(
    model: nn.Module,
    data: Any,
    source: Adversary,
    target: Adversary,
    *,
    rounds: int = 2,
    steps: int | None = None,
    layer: Layer = None,
    limit: int | None = None,
    batch_size: int = 256,
    seed: int | None = None,
) -> Hausdorff:
    """Estimate the mean of ``max over the target, min over the source, of ||h(x1) - h(x2)||``.

    Each round takes the target's point that is farthest from the last source point, at first the
    clean image, and then the source's point that is nearest to it. The arguments are `variation`'s.
    """
    check_layer(layer)
    check_count("rounds", rounds)
    study = Study.of(model, data, limit, batch_size, seed)
    check_fit(name_attacks({"source": source, "target": target}), study.source)
    away = search_for(target, Distance(layer), steps)
    towards = search_for(source, Distance(layer, -1), steps)

    def estimate(batch: Batch) -> Tensor:
        seen, gaps = [batch.read(batch.x, layer)], []
        for number in range(rounds):
            far = batch.read(batch.find(away, seen[-1], number)[0], layer)
            seen.append(batch.read(batch.find(towards, far, number)[0], layer))
            gaps.append((torch.stack(seen) - far).flatten(2).norm(dim=2).amin(0))
        return torch.stack(gaps).amax(0)

    return Hausdorff(study.measure(estimate), layer is None)
