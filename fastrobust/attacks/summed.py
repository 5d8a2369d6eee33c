"""The variation search as the AT-VR authors' code runs it, which never clears its gradients."""

from dataclasses import dataclass, fields
from typing import ClassVar

from torch import Tensor

from fastrobust.attacks.job import Job
from fastrobust.attacks.lanes import Lanes, LpLanes, Rule, has_slope, lp_table
from fastrobust.threats import L2
from fastrobust.threats.lpips import unit


class _SummedLanes(LpLanes):
    """In l2 the sum is scaled to length 1 at each step, so the first gradient prevails."""

    def __init__(self, x: Tensor, keys: Tensor, table: Tensor, rescaled: bool) -> None:
        super().__init__(x, keys, table)
        self._sum, self._rescaled = self.parameter.new_zeros(()), rescaled

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        total = self._sum + grad.nan_to_num(0, 0, 0) / len(self._x)  # Of the batch's mean.
        self._sum = unit(total) if self._rescaled else total
        super().move(step, self._sum, score)
        return has_slope(grad)


@dataclass(frozen=True)
class Summed(Rule):
    """Steps in an lp ball along the sum of all the gradients so far."""

    watches: ClassVar[bool] = False

    @classmethod
    def of(cls, job: Job) -> "Summed":
        return cls(**{field.name: getattr(job, field.name) for field in fields(Job)})

    def table(self, width: int) -> Tensor:
        return lp_table([self], width)

    def begin(self, x: Tensor, keys: Tensor, table: Tensor) -> Lanes:
        return _SummedLanes(x, keys, table, isinstance(self.threat, L2))
