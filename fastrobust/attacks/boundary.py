"""A search for the nearest misclassified image, by the rule of FAB (Croce and Hein, 2020).

It jumps to where the linearised boundary would be, however far, and then works back towards the
clean image. So it crosses flat regions in which an ascent finds nothing.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrobust.attacks.lanes import Lanes, Rule
from fastrobust.ops import rows
from fastrobust.threats.lp import Lp

_OVERSHOOT, _PULL = 1.05, 0.1
_RETREAT = 0.75, 0.9  # FAB keeps 0.9 of the offset. Far outside the ball, that wastes steps.
_PATIENCE, _HASTE = 3, 0.1  # After so many steps short of the boundary, each overshoots more.


class _Boundary(Lanes):
    """Its score is the radius over the least distance found, or 1 + the margin once within it."""

    def __init__(self, x: Tensor, eps: Tensor, threat: Lp) -> None:
        self.parameter, self._x, self._threat = x, x.flatten(1), threat
        self._eps = eps.expand(len(x)).contiguous()
        self._norm = torch.full_like(self._eps, threat.code, dtype=torch.int32)
        self._misses = torch.zeros_like(self._eps)

    def rate(self, score: Tensor, success: Tensor) -> tuple[Tensor, Tensor]:
        self._margin = score.nan_to_num(0, 0, 0)
        offset = self.parameter.flatten(1) - self._x
        distance = torch.linalg.vector_norm(offset, self._threat.order, dim=1)
        within = success & (distance <= self._eps)
        nearness = torch.where(success, self._eps / distance, 0)
        self._misses = (self._misses + 1) * ~success
        self._kept = nearness.clamp(*_RETREAT).where(success, 1)
        return torch.where(within, 1 + self._margin.clamp(min=0), nearness), within

    def allowed(self, parameter: Tensor) -> Tensor:
        z, still = parameter.flatten(1), torch.zeros_like(self._eps)
        z = rows.step(z, self._x, z, self._norm, self._eps, still, self._norm + 1)[0]
        return z.view(parameter.shape)

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        x, normal = self._x, grad.flatten(1).nan_to_num(0, 0, 0)
        offset = self.parameter.flatten(1) - x
        rise, kept = (normal * offset).sum(1), self._kept
        # FAB steps back from a misclassified point and passes again. The same plane serves here.
        starts = torch.cat([x.addcmul(offset, kept[:, None]), x])
        gaps = torch.cat([(1 - kept) * rise, rise]) - self._margin.repeat(2)
        moves, lengths = rows.to_plane(starts, normal, gaps, self._threat.code)
        late = (self._misses - _PATIENCE).clamp(min=0)
        stretch = (_OVERSHOOT + _HASTE * late).repeat(2)[:, None]
        (here, home), (near, far) = starts.addcmul_(moves, stretch).chunk(2), lengths.chunk(2)
        pull = (near / (near + far)).nan_to_num(0).clamp(max=_PULL) / (1 + late)
        self.parameter = here.lerp(home, pull[:, None]).clamp_(0, 1).view(grad.shape)
        return far > 0


@dataclass(frozen=True)
class Nearest(Rule):
    """Its goal must be a margin. It starts at the clean image, and draws no noise."""

    def table(self, width: int) -> Tensor:
        return torch.tensor([self.threat.eps], dtype=torch.float32, device="cpu")

    def begin(self, x: Tensor, keys: Tensor, table: Tensor) -> Lanes:
        assert isinstance(self.threat, Lp)
        return _Boundary(x, table, self.threat)
