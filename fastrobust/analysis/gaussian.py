"""Linear models on two Gaussians: Appendix D of Dai et al. (2022)."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.analysis.losses import LossGap, Point, loss_gap
from fastrobust.analysis.result import Result, Row
from fastrobust.analysis.variation import Expansion, expansion
from fastrobust.attacks.apgd import APGD
from fastrobust.checks import check_amount, check_choice, check_count
from fastrobust.engine import state
from fastrobust.objectives.single import AT
from fastrobust.objectives.variation import Variation
from fastrobust.threats import L2, Linf
from fastrobust.threats.lp import Lp
from fastrobust.training.callbacks import Warmup
from fastrobust.training.loop import train

_BALLS = {"linf": Linf, "l2": L2}
_SOURCE, _WIDE, _STEPS, _FEATURES = 0.01, 0.05, 10, "0"
LAMBDAS = {"linf": (0, 0.01, 0.05, 0.1, 0.5), "l2": (0, 0.1, 0.5, 1, 5)}
RADII = tuple(n / 100 for n in range(1, 10))
Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True, repr=False)
class Gaussian(Result):
    """Each dict is keyed by the source's norm.

    Attributes:
        expansions: Figure 3, also by the target's norm.
        curves: Figures 4 and 5, on the training samples. Their models are named by lambda.
        held_out: Figure 6, on new samples.
    """

    expansions: dict[str, dict[str, Expansion]]
    curves: dict[str, LossGap]
    held_out: dict[str, LossGap]

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        parts = {"training": self.curves, "held-out": self.held_out}
        return ("samples", "source", *Point._fields, "slope"), [
            (samples, source, *point, self._slope(source, point))
            for samples, curves in parts.items()
            for source, curve in curves.items()
            for point in curve.points
        ]

    def _slope(self, source: str, point: Point) -> float | None:
        return (
            self.expansions[source][point.threat.lower()].slope if point.radius == _WIDE else None
        )

    def _inches(self) -> tuple[float, float]:
        return 7.5 * len(self.curves), 12

    def draw(self, figure: Any) -> None:
        columns = figure.subfigures(1, len(self.curves), squeeze=False)[0]
        for column, (source, curve) in zip(columns, self.curves.items(), strict=True):
            slopes, gaps, accuracies, held_out = column.subfigures(4)
            for part, (target, found) in zip(
                slopes.subfigures(1, 2), self.expansions[source].items(), strict=True
            ):
                found.draw(part)
                part.suptitle(f"From {source} to {target}")
            curve.draw(gaps)
            curve.draw(accuracies, "accuracy")
            self.held_out[source].draw(held_out)
            gaps.suptitle(f"Trained in {source}")
            held_out.suptitle("On new samples")


def _samples(count: int, inputs: int, sigma: float) -> Pair:
    y, x = torch.arange(count) % 2, sigma * torch.randn(count, inputs)
    x[:, 0] += 0.25 + 0.5 * y
    return x.clamp(0, 1), y


def _model(inputs: int, features: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, features), nn.Linear(features, 2))


def gaussian(
    inputs: int = 25,
    sigma: float = 0.125,
    features: int = 5,
    *,
    lambdas: Mapping[str, Sequence[float]] = LAMBDAS,
    radii: Sequence[float] = RADII,
    epochs: int = 200,
    samples: int = 2000,
    random_models: int = 100,
    seed: int | None = None,
) -> Gaussian:
    """One of the paper's settings (n, sigma, d). Sources have a radius of 0.01.

    The others are (25, 0.125, 25), (25, 0.25, 5) and (100, 0.125, 5).

    Args:
        lambdas: By source, ``"linf"`` or ``"l2"``, the weights of the features' variation.
        radii: Of the targets, in both norms.
        random_models: How many standard Gaussian feature maps give the slopes, to a radius of 0.05.
    """
    counts = {"inputs": inputs, "features": features, "epochs": epochs, "samples": samples}
    for name, value in (counts | {"random_models": random_models}).items():
        check_count(name, value)
    for name, values in lambdas.items():
        check_choice("A source", name, _BALLS)
        for lam in values:
            check_amount("A lambda", lam)
    targets = [ball(radius) for ball in _BALLS.values() for radius in radii]
    seed, found = state.resolve_seed(seed), Gaussian({}, {}, {})
    with state.seeded(seed, torch.device("cpu")):
        seen, unseen = (_samples(samples, inputs, check_amount("sigma", sigma)) for _ in range(2))
        start, weights = _model(inputs, features), torch.randn(random_models, features, inputs)

    def at_random() -> Iterator[nn.Module]:
        for weight in weights:
            model = copy.deepcopy(start)
            model.get_parameter(f"{_FEATURES}.weight").data = weight
            yield model

    def trained(source: Lp, lam: float) -> nn.Module:
        spread = Variation(source, layer=_FEATURES, steps=_STEPS, step_size=_SOURCE / 9)
        # The loss of two linear classes has one direction of ascent, so few steps find its peak.
        objective, model = AT(APGD(source, steps=_STEPS)) + lam * spread, copy.deepcopy(start)
        options: dict[str, Any] = {"weight_decay": 0, "scheduler": "constant", "precision": "fp32"}
        options |= {"callbacks": [Warmup(0)], "seed": seed, "verbose": False, "distributed": False}
        train(model, seen, objective, epochs=epochs, batch_size=100, **options)
        return model

    how: dict[str, Any] = {"steps": _STEPS, "batch_size": samples, "seed": seed}
    for name, values in lambdas.items():
        source = _BALLS[name](_SOURCE)
        found.expansions[name] = {
            target: expansion(at_random(), seen, source, ball(_WIDE), layer=_FEATURES, **how)
            for target, ball in _BALLS.items()
        }
        models = {f"λ = {lam:g}": trained(source, lam) for lam in values}
        found.curves[name] = loss_gap(models, seen, source, targets, **how)
        found.held_out[name] = loss_gap(models, unseen, source, targets, **how)
    return found
