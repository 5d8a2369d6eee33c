"""ReColorAdv (Laidlaw and Feizi, 2019): one function of colour, applied to every pixel alike."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastrobust.ops import field, lattice
from fastrobust.threats.base import Noise
from fastrobust.threats.cube import Cube, check_parameter, check_planes, set_amount


@dataclass(frozen=True, repr=False)
class ReColor(Cube):
    """Each colour is interpolated in a 16 x 32 x 32 lattice over CIELUV, whose nodes may move.

    The parameter is the nodes' offsets, (N, 3, 16, 32, 32). The bound holds for nodes and not for
    pixels: a saturated colour lies outside the lattice, and is first brought into it.

    Attributes:
        eps: The bound on each offset, in scaled CIELUV: 0.06 is 6 in L, and 12 in u and v.
        tau: The weight of the offsets' roughness in an attack's goal, by default ``0.0036 / eps``.
    """

    _: KW_ONLY
    tau: float | None = None

    recordable: ClassVar[bool] = True
    pgd_rule: ClassVar[str] = "adam"
    pgd_random_start: ClassVar[bool] = False
    step_share: ClassVar[float] = 0.001 / 0.06
    pair_share: ClassVar[float] = 1 / 255 / 0.04

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tau is not None:
            set_amount(self, "tau")
        if self.eps > 1:
            raise ValueError(
                f"ReColor({self.eps:g}) is wider than the whole lattice, which spans [0, 1]. For "
                f"{self.eps:g} units of lightness, write ReColor({self.eps / 100:g})."
            )

    def __repr__(self) -> str:
        tau = "" if self.tau is None else f", tau={self.tau:g}"
        return f"ReColor({self.eps:g} in scaled LUV{tau})"

    @property
    def weight(self) -> float:
        return (self.eps and 0.0036 / self.eps) if self.tau is None else self.tau

    def start(self, x: Tensor, noise: Noise | None) -> Tensor:
        check_planes(self, x, colour=True)
        shape = 3, *lattice.NODES
        return x.new_zeros(len(x), *shape) if noise is None else self.eps * noise.uniform(*shape)

    def project(self, parameter: Tensor, x: Tensor) -> Tensor:
        check_parameter(self, parameter, x, 3, *lattice.NODES)
        still, moments = field.Update(0, 0, 0, self.eps), field.new_moments(parameter, False)
        return lattice.lattice_step(parameter.detach(), parameter.detach(), moments, still)[0]

    def render(self, parameter: Tensor, x: Tensor) -> Tensor:
        check_parameter(self, parameter, x, 3, *lattice.NODES)
        return lattice.Cells.of(x).paint(parameter).view(x.shape)

    def penalty(self, parameter: Tensor, x: Tensor) -> Tensor:
        return self.weight * field.roughness(parameter)

    def trim(self, parameter: Tensor, x: Tensor) -> Tensor:
        """Zero the nodes that no pixel reads, which leaves the image as it is."""
        nodes, flat = lattice.Cells.of(x).nodes.expand(-1, 3, -1), parameter.flatten(2)
        return torch.zeros_like(flat).scatter_(2, nodes, flat.gather(2, nodes)).view_as(parameter)
