"""Threats that move pixels: StAdv (Xiao et al., 2018) and elastic warps (Kang et al., 2019)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fastrobust.ops import field, flow
from fastrobust.threats.base import Noise
from fastrobust.threats.cube import Cube, check_parameter, check_planes, set_amount


@dataclass(frozen=True, repr=False)
class StAdv(Cube):
    """Each pixel is read from nearby, bilinearly, with black outside the image.

    The parameter is a flow (N, H, W, 2), horizontal then vertical, in the bound's unit.

    Attributes:
        eps: The bound on each component in grid units, in which the image spans [-1, 1]. The
            papers' 0.05 is 0.8 pixels of 32, and 5.6 of 224.
        pixels: The bound in pixels, in place of `eps`.
        tau: The weight of the flow's roughness in an attack's goal, by default ``0.0025 / eps``.
    """

    eps: float = None  # type: ignore[assignment]
    _: KW_ONLY
    pixels: float | None = None
    tau: float | None = None

    recordable: ClassVar[bool] = True
    pgd_rule: ClassVar[str] = "adam"
    suite_rule: ClassVar[str] = "two_sided"
    pgd_random_start: ClassVar[bool] = False
    step_share: ClassVar[float] = 0.01 / 0.05
    pair_share: ClassVar[float] = 1 / 255 / 0.03

    def __post_init__(self) -> None:
        if self.pixels is not None and self.eps in (None, self.pixels):
            set_amount(self, "pixels")
            object.__setattr__(self, "eps", self.pixels)
        elif self.eps is None or self.pixels is not None:
            raise TypeError("StAdv takes one bound: StAdv(0.05) in grid units, or StAdv(pixels=1).")
        super().__post_init__()
        if self.tau is not None:
            set_amount(self, "tau")
        if self.pixels is None and self.eps >= 1:
            raise ValueError(
                f"StAdv({self.eps:g}) moves pixels by half the image or more, since the image "
                f"spans [-1, 1]. For pixels, write StAdv(pixels={self.eps:g})."
            )

    def __repr__(self) -> str:
        bound = f"{self.eps:g} {'grid units' if self.pixels is None else 'pixels'}"
        return f"StAdv({bound}{'' if self.tau is None else f', tau={self.tau:g}'})"

    def in_pixels(self, x: Tensor) -> str:
        across, down = (self.eps * unit for unit in self.unit(x))
        return f"up to {across:.3g} pixels across and {down:.3g} down"

    def unit(self, x: Tensor) -> flow.Unit:
        check_planes(self, x)
        return flow.grid_unit(x) if self.pixels is None else (1.0, 1.0)

    @property
    def weight(self) -> float:
        return (self.eps and 0.0025 / self.eps) if self.tau is None else self.tau

    def _planes(self, parameter: Tensor, x: Tensor) -> Tensor:
        check_parameter(self, parameter, x, *x.shape[2:], 2)
        return parameter.movedim(3, 1)

    def start(self, x: Tensor, noise: Noise | None) -> Tensor:
        check_planes(self, x)
        shape = 2, *x.shape[2:]
        planes = x.new_zeros(len(x), *shape) if noise is None else self.eps * noise.uniform(*shape)
        return planes.movedim(1, 3)

    def project(self, parameter: Tensor, x: Tensor) -> Tensor:
        return flow.confine(self._planes(parameter, x), self.unit(x), self.eps).movedim(1, 3)

    def render(self, parameter: Tensor, x: Tensor) -> Tensor:
        return field.clip(
            flow.differentiable_warp(x, self._planes(parameter, x), self.unit(x)), 0, 1
        )

    def check(self, parameter: Tensor, x: Tensor) -> Tensor:
        excess = (parameter - self.project(parameter, x)).abs()
        return excess.flatten(1).amax(1) <= 1e-5 * self.eps

    def penalty(self, parameter: Tensor, x: Tensor) -> Tensor:
        return self.weight * field.roughness(self._planes(parameter, x))


def _blur(length: int, sigma: float, like: Tensor) -> Tensor:
    """The matrix of a unit-sum Gaussian along one axis, reflected at the ends."""
    reach = min(math.ceil(4 * sigma), length - 1)
    taps, own = (torch.arange(n, device=like.device) for n in (2 * reach + 1, length))
    weights = (-(((taps - reach).to(like.dtype) / sigma) ** 2) / 2).softmax(0)
    source = length - 1 - (length - 1 - (own[:, None] + taps - reach).abs()).abs()
    return ((source[:, :, None] == own) * weights[:, None]).sum(1)


@dataclass(frozen=True, repr=False)
class Elastic(Cube):
    """A warp by a blurred field (N, 2, H, W), each of whose entries is at most `eps` pixels.

    The blur's sigma is 3 / 224 of the image's shorter side.

    Attributes:
        zoom: Add the zoom of up to half a pixel that the authors' code has on torch 1.3 and later.
    """

    _: KW_ONLY
    zoom: bool = False

    recordable: ClassVar[bool] = True

    def __repr__(self) -> str:
        return f"Elastic({self.eps:g} pixels{', zoom=True' * bool(self.zoom)})"

    @property
    def suite_rule(self) -> str:
        return "two_sided" if self.eps <= 1 and not self.zoom else "step"

    def start(self, x: Tensor, noise: Noise | None) -> Tensor:
        check_planes(self, x)
        shape = 2, *x.shape[2:]
        return x.new_zeros(len(x), *shape) if noise is None else self.eps * noise.uniform(*shape)

    def render(self, parameter: Tensor, x: Tensor) -> Tensor:
        check_parameter(self, parameter, x, 2, *x.shape[2:])
        (height, width), sigma = x.shape[2:], 3 * min(x.shape[2:]) / 224
        shift = _blur(height, sigma, x) @ parameter @ _blur(width, sigma, x).T
        if self.zoom:
            sides = (torch.linspace(-0.5, 0.5, n, device=x.device) for n in (width, height))
            shift = shift + torch.stack(torch.meshgrid(*sides, indexing="xy"))
        return field.clip(flow.differentiable_warp(x, shift, (1.0, 1.0)), 0, 1)
