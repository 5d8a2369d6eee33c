"""The loss under an unseen threat: against its radius, and as the variation predicts it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastrobust.analysis.result import Result, Row, bars, legend, literal, look
from fastrobust.analysis.study import Batch, Study, search_for
from fastrobust.analysis.variation import measure_variation
from fastrobust.attacks.configured import Adversary
from fastrobust.attacks.goals import misclassified
from fastrobust.attacks.job import Search
from fastrobust.checks import check_amount
from fastrobust.engine.state import resolve_seed
from fastrobust.evaluation.request import Attacks, check_fit, name_attacks
from fastrobust.threats import L1, L2, Linf, Threat
from fastrobust.threats.base import check_threat_type
from fastrobust.threats.lp import is_fused

LIPSCHITZ = 2**0.5  # Of cross-entropy in the logits.
RADII = (
    *(Linf(levels / 255) for levels in range(8, 25)),
    *(L2(tenths / 10) for tenths in range(5, 22)),
    *(L1(radius) for radius in range(5, 22)),
)


def _outcome(job: Search, batch: Batch) -> Tensor:
    """Each sample's loss and whether it is wrong, at the worse of the point found and `x`."""
    both = (batch.read(z) for z in (*batch.find(job), batch.x))
    rows = [
        [F.cross_entropy(z, batch.y, reduction="none"), misclassified(z, batch.y)] for z in both
    ]
    return torch.stack([torch.stack([loss, wrong.float()], 1) for loss, wrong in rows]).amax(0)


def _outcomes(study: Study, attack: Adversary, steps: int | None) -> Tensor:
    return study.measure(partial(_outcome, search_for(attack, None, steps)))


class Point(NamedTuple):
    """`gap` is the loss less the source's. `accuracy` is under this one search, and may be high."""

    model: str
    threat: str
    radius: float
    loss: float
    gap: float
    accuracy: float


@dataclass(frozen=True, repr=False)
class LossGap(Result):
    points: list[Point]

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        return Point._fields, self.points

    def _inches(self) -> tuple[float, float]:
        return 1 + 3.5 * len({point.threat for point in self.points}), 3.5

    def draw(self, figure: Any, quantity: str = "gap") -> None:
        curves: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
        for point in self.points:
            curves[point.threat][point.model].append((point.radius, getattr(point, quantity)))
        panels = figure.subplots(1, len(curves), squeeze=False)[0]
        for axes, (threat, own) in zip(panels, curves.items(), strict=True):
            lines = [
                axes.plot(*zip(*curve, strict=True), **look(n))[0]
                for n, curve in enumerate(own.values())
            ]
            axes.set(xlabel=f"{literal(threat)} radius")
        panels[0].set(ylabel={"gap": "Loss less the source's"}.get(quantity, quantity.capitalize()))
        legend(panels[-1], lines, own)


def _kind(threat: Threat) -> str:
    return " ".join([type(threat).__name__, *filter(None, [getattr(threat, "norm", None)])])


def loss_gap(
    models: nn.Module | Mapping[str, nn.Module],
    data: Any,
    source: Threat,
    targets: Sequence[Threat] = RADII,
    *,
    steps: int | None = None,
    limit: int | None = None,
    batch_size: int = 256,
    seed: int | None = None,
) -> LossGap:
    """The mean of the highest cross-entropy found in each target, less that in the source.

    Args:
        models: One, or a dict of them to compare.
        targets: A curve joins those of one class. By default they are the paper's 17 radii in each
            of l-infinity, l2 and l1. A wider lp ball inherits what a narrower one found.
        steps: As for `variation`.
    """
    named = models if isinstance(models, Mapping) else {"model": models}
    if not named or not isinstance(targets, list | tuple) or not targets:
        raise ValueError("loss_gap needs a model, and a list of targets such as [Linf(12 / 255)].")
    for threat in (source, *targets):
        check_threat_type(threat)
    seed, points = resolve_seed(seed), []
    for name, model in named.items():
        study = Study.of(model, data, limit, batch_size, seed)
        check_fit(name_attacks([source, *targets]), study.source)
        found: dict[int, Tensor] = {}
        narrower: dict[type, Tensor] = {}
        ordered = sorted([source, *targets], key=lambda threat: threat.eps)
        for threat in ordered:
            outcomes = _outcomes(study, threat, steps)
            if is_fused(threat):
                outcomes = outcomes.maximum(narrower.get(type(threat), outcomes))
                narrower[type(threat)] = outcomes
            found[id(threat)] = outcomes.mean(0)
        for threat in sorted(targets, key=lambda threat: threat.eps):
            loss, wrong = found[id(threat)].tolist()
            gap = loss - found[id(source)][0].item()
            points.append(Point(str(name), _kind(threat), threat.eps, loss, gap, 1 - wrong))
    return LossGap(points)


@dataclass(frozen=True, repr=False)
class LossPrediction(Result):
    """Corollary 4.4 of Dai et al. (2022), with measured slopes. It is an estimate, and no bound.

    Attributes:
        variation: Of the logits, in the source.
        slopes: By target, that of its `expansion` from the source.
        measured: By target, the loss that a search found, if one was made.
    """

    source_loss: float
    variation: float
    slopes: Mapping[str, float]
    measured: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.slopes, Mapping):
            raise TypeError(
                f"slopes must name each target, as {{'wide': 1.7}}, but is {self.slopes!r}."
            )

    @property
    def predicted(self) -> dict[str, float]:
        rise = LIPSCHITZ * self.variation
        return {name: self.source_loss + rise * slope for name, slope in self.slopes.items()}

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        header = "target", "source variation", "source loss", "slope", "predicted", "measured"
        return header, [
            (
                name,
                self.variation,
                self.source_loss,
                self.slopes[name],
                loss,
                self.measured.get(name),
            )
            for name, loss in self.predicted.items()
        ]

    def draw(self, figure: Any) -> None:
        measured = [self.measured.get(name, torch.nan) for name in self.slopes]
        series = {"predicted": list(self.predicted.values()), "measured": measured}
        bars(axes := figure.subplots(), list(self.slopes), series)
        axes.set(xlabel="Cross-entropy")


def predict_loss(
    model: nn.Module,
    data: Any,
    source: Threat,
    targets: Attacks,
    slopes: Sequence[float] | Mapping[str, float] | float,
    *,
    steps: int | None = None,
    limit: int | None = None,
    batch_size: int = 256,
    seed: int | None = None,
) -> LossPrediction:
    """Predict the loss in each target's union with the source, and measure it too.

    Args:
        slopes: One for each target, in their order or by their names, from `expansion`.
    """
    named = name_attacks(targets)
    if not isinstance(slopes, Mapping):
        listed = np.atleast_1d(slopes).tolist()
        slopes = dict(zip(named, listed, strict=True)) if len(listed) == len(named) else {}
    if not named or set(slopes) != set(named):
        raise ValueError(f"There must be one slope for each of the targets {list(named)}.")
    slopes = {name: check_amount("A slope", slopes[name]) for name in named}
    study = Study.of(model, data, limit, batch_size, seed)
    check_fit(named, study.source)
    spread, own = measure_variation(study, source, None, steps), _outcomes(study, source, steps)
    measured = {
        name: _outcomes(study, target, steps).maximum(own)[:, 0].mean().item()
        for name, target in named.items()
    }
    return LossPrediction(own[:, 0].mean().item(), spread.value, slopes, measured)
