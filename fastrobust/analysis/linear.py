"""The variation of linear features, without the box: Appendix B of Dai et al. (2022)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrobust.analysis.result import Result, Row, bars
from fastrobust.engine.inputs import as_tensor
from fastrobust.threats.lp import Lp, check_ball

_ENUMERATED = 16  # The most inputs whose corners are all tried.


class Bounds(NamedTuple):
    """`exact` is None for l-infinity with several outputs and over 16 inputs, which is NP-hard."""

    lower: float
    exact: float | None
    upper: float


@dataclass(frozen=True, repr=False)
class LinearBounds(Result):
    source: Bounds
    target: Bounds

    @property
    def slope(self) -> float:
        """Lemmas B.5 and B.7: a valid slope from the source to its union with the target."""
        upper = max(self.source.upper, self.target.upper)
        return upper / self.source.lower if self.source.lower else torch.inf

    def table(self) -> tuple[Sequence[str], Sequence[Row]]:
        rows = [
            ("source", *self.source),
            ("target", *self.target),
            ("slope", None, None, self.slope),
        ]
        return ("", *Bounds._fields), rows

    def draw(self, figure: Any) -> None:
        pairs = zip(Bounds._fields, self.source, self.target, strict=True)
        series = {name: [torch.nan if v is None else v for v in pair] for name, *pair in pairs}
        bars(axes := figure.subplots(), ["source", "target"], series)
        axes.set(xlabel="Variation")


def _gain(weight: Tensor, order: float) -> float | None:
    """The longest image of a vector of norm 1."""
    if order == 2:
        return torch.linalg.matrix_norm(weight, 2).item()
    if order == 1:
        return weight.norm(dim=0).max().item()
    if len(weight) == 1:
        return weight.abs().sum().item()
    if weight.shape[1] > _ENUMERATED:
        return None
    corners = weight.new_tensor(list(itertools.product((1, -1), repeat=weight.shape[1])))
    return (corners @ weight.T).norm(dim=1).max().item()


def _bounds(weight: Tensor, ball: Lp) -> Bounds:
    singular, root, gain = (
        torch.linalg.svdvals(weight),
        weight.shape[1] ** 0.5,
        _gain(weight, ball.order),
    )
    lower = singular.min().item() / (root if ball.order == 1 else 1)
    upper = singular.max().item() * (root if ball.order > 2 else 1)
    return Bounds(2 * ball.eps * lower, gain and 2 * ball.eps * gain, 2 * ball.eps * upper)


def linear_bounds(weight: Any, source: Lp, target: Lp) -> LinearBounds:
    """Lemmas B.3 and B.4 for ``h(x) = Wx + b`` in two lp balls, beside the exact variation.

    Args:
        weight: W, with a row for each feature, or the ``nn.Linear``.
    """
    weight = as_tensor(weight.weight if isinstance(weight, nn.Linear) else weight).double().cpu()
    if weight.ndim != 2 or not weight.numel() or not weight.isfinite().all():
        raise ValueError(f"weight must be a finite matrix, but has shape {tuple(weight.shape)}.")
    for ball in (source, target):
        check_ball("linear_bounds", ball)
    return LinearBounds(_bounds(weight, source), _bounds(weight, target))
