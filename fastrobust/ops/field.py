"""What a flow and a colour lattice share. A field is (N, planes, *sites)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_SOFTENING = 1e-10


def clip(values: Tensor, low: float, high: float) -> Tensor:
    """`clamp`, with a gradient at the bounds themselves, which PyTorch's lacks."""
    clipped = values.detach().clamp(low, high)
    return values.where(values == clipped, clipped) if values.requires_grad else clipped


def _edges(field: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    gap = field.diff(dim=axis)
    return gap, (gap.square().sum(1, keepdim=True) + _SOFTENING).sqrt()


def roughness(field: Tensor) -> Tensor:
    """The sum (N,) over sites and their neighbours of the distance between the two's values."""
    return sum(2 * _edges(field, axis)[1].flatten(1).sum(1) for axis in range(2, field.ndim))  # type: ignore[return-value]


def _roughness_gradient(field: Tensor) -> Tensor:
    total = torch.zeros_like(field)
    for axis in range(2, field.ndim):
        gap, length = _edges(field, axis)
        total -= 2 * F.pad(gap / length, (0, 0) * (field.ndim - 1 - axis) + (1, 1)).diff(dim=axis)
    return total


class Update(NamedTuple):
    """The numbers of one step. `tau` weighs the `roughness`, and `eps` bounds each entry."""

    step: int
    size: float
    tau: float = 0.0
    eps: float = math.inf

    @property
    def variant(self) -> bool:
        return bool(self.tau)

    @property
    def adam(self) -> tuple[float, float]:
        """The factors on the two moments, with their biases corrected."""
        return self.size / (1 - 0.9 ** (self.step + 1)), (1 - 0.999 ** (self.step + 1)) ** -0.5


def new_moments(parameter: Tensor, adam: bool) -> Tensor:
    """Adam's two moments, stacked. Sign steps have none."""
    return parameter.new_zeros(2 * adam, *parameter.shape)


def ascend(field: Tensor, slope: Tensor, moments: Tensor, update: Update) -> tuple[Tensor, Tensor]:
    """A step up the slope less the penalty's, and the new moments. Nothing is projected."""
    slope = slope.nan_to_num(0, 0, 0)
    slope = slope - update.tau * _roughness_gradient(field) if update.tau else slope
    if not len(moments):
        return field.add(slope.sign(), alpha=update.size), moments
    mean, square = 0.9 * moments[0] + 0.1 * slope, 0.999 * moments[1] + 0.001 * slope * slope
    size, unbias = update.adam
    return field + size * mean / (square.sqrt() * unbias + 1e-8), torch.stack([mean, square])
