"""The l-infinity, l2 and l1 balls, cut by the box [0, 1]. Their parameter is the image itself."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastrobust import ops
from fastrobust.checks import check_amount
from fastrobust.ops import rows
from fastrobust.threats.base import Noise

_PIXEL_ROUNDING = 2.0**-24  # Float32's spacing just below 1.
FINISH = 0.8  # From this share of an l1 search on, it stops exploring.


@dataclass(frozen=True, repr=False)
class Lp:
    eps: float

    order: ClassVar[float]
    code: ClassVar[int]
    step_share: ClassVar[float]  # The default step, as a share of the radius.

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", check_amount(f"{type(self).__name__}'s radius", self.eps))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.eps:g})"

    def start(self, x: Tensor, noise: Noise | None) -> Tensor:
        if noise is None:
            return x.clone()
        norm = torch.full((len(x),), self.code, dtype=torch.int32, device=x.device)
        eps = x.new_full((len(x),), self.eps)
        return lp_start(x, norm, eps, noise)

    def direction(self, grad: Tensor, z: Tensor, x: Tensor) -> Tensor:
        k = torch.full((len(z),), sparsity(z[0].numel(), 0.5), dtype=torch.int32, device=z.device)
        return rows.direction(grad.flatten(1), z.flatten(1), self.code, k).view(z.shape)

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        return ops.project(z, x, self)

    def render(self, z: Tensor, x: Tensor) -> Tensor:
        return z

    def check(self, z: Tensor, x: Tensor) -> Tensor:
        """Allows 1e-5 of the radius, and the float32 rounding of each pixel that moved."""
        z, x = z.flatten(1).double(), x.flatten(1).double()
        offset = ((z - x).abs() - _PIXEL_ROUNDING).clamp(min=0)
        length = torch.linalg.vector_norm(offset, self.order, dim=1)
        return (length <= self.eps * (1 + 1e-5)) & ((z >= 0) & (z <= 1)).all(1)


class Linf(Lp):
    """The images z in [0, 1] with max |z - x| <= eps. Eight grey levels is ``Linf(8 / 255)``."""

    order, code, step_share = math.inf, rows.LINF, 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps > 1:
            raise ValueError(
                f"Linf({self.eps:g}) is wider than the whole range of a pixel, which is [0, 1]. "
                f"For {self.eps:g} grey levels, write Linf({self.eps:g}/255)."
            )

    def __repr__(self) -> str:
        levels = round(self.eps * 255)
        whole = 0 < levels < 51 and math.isclose(self.eps * 255, levels)
        return f"Linf({levels}/255)" if whole else super().__repr__()


class L2(Lp):
    """The images z in [0, 1] whose Euclidean distance from x is at most eps."""

    order, code, step_share = 2, rows.L2, 0.15


class L1(Lp):
    """The images z in [0, 1] with sum |z - x| <= eps."""

    order, code, step_share = 1, rows.L1, 1.0


def is_fused(threat: Any) -> bool:
    """Whether the fused kernels describe this threat. A subclass may have changed the set."""
    return type(threat) in (Linf, L2, L1)


def check_ball(user: str, threat: Any) -> None:
    if not is_fused(threat):
        raise TypeError(f"{user} takes Linf, L2 or L1, but got {threat!r}.")


def lp_start(x: Tensor, norm: Tensor, eps: Tensor, noise: Noise) -> Tensor:
    """Random starts for lanes of images, with a norm code and a radius for each row."""
    length = torch.where(norm == rows.LINF, eps, eps * noise.reach)
    return rows.random_start(x.flatten(1), norm, length, noise.keys).view(-1, *x.shape[1:])


def sparsity(width: float, progress: float) -> int:
    """How many pixels an l1 step moves, when a share `progress` of the search is done.

    It starts wide, to explore, and ends on one pixel, which a linear model's optimum needs.
    """
    return round(max(0.01 * width, 1) ** max(1 - (progress / 0.9) ** 8, 0))
