"""What the image threats share: their checks, and a parameter that is bounded entry by entry."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastrobust.checks import check_amount

SLACK = 1 + 1e-5


def check_planes(threat: Any, x: Tensor, colour: bool = False) -> None:
    if x.ndim != 4 or (colour and x.shape[1] != 3):
        raise ValueError(
            f"{threat!r} needs {'RGB images (N, 3, H, W)' if colour else 'images (N, C, H, W)'}, "
            f"but each of these has shape {tuple(x.shape[1:])}."
        )


def check_parameter(threat: Any, parameter: Tensor, x: Tensor, *shape: int) -> None:
    """Kernels take addresses, and trust that this was checked."""
    check_planes(threat, x)
    if parameter.shape != (len(x), *shape) or parameter.device != x.device:
        raise ValueError(
            f"For these images, {threat!r} has a parameter {(len(x), *shape)} on {x.device}, but "
            f"got {tuple(parameter.shape)} on {parameter.device}."
        )


def set_amount(threat: Any, name: str) -> None:
    value = check_amount(f"{type(threat).__name__}'s {name}", getattr(threat, name))
    object.__setattr__(threat, name, value)


def peak_scaled(grad: Tensor) -> Tensor:
    """Each sample's gradient over its largest magnitude."""
    return grad / grad.abs().amax(tuple(range(1, grad.ndim)), keepdim=True).clamp(min=1e-38)


@dataclass(frozen=True, repr=False)
class Cube:
    eps: float

    def __post_init__(self) -> None:
        set_amount(self, "eps")

    def project(self, parameter: Tensor, x: Tensor) -> Tensor:
        return parameter.clamp(-self.eps, self.eps)

    def check(self, parameter: Tensor, x: Tensor) -> Tensor:
        return parameter.flatten(1).abs().amax(1) <= self.eps * SLACK
