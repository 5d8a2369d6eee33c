"""What a threat must provide, and the noise that it starts from."""

import math
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from fastrobust.ops import noise, rows


class Noise:
    """Random values for a batch. A sample's values do not depend on the batch that it is in.

    Attributes:
        keys: The generator's key for each sample, (N, 2).
        reach: The share of the radius (N,) at which a start on a sphere should lie: uniform in
            (0, 1) for an attack, and 1 for a variation pair.
    """

    def __init__(self, keys: Tensor, reach: Tensor) -> None:
        self.keys, self.reach, self._drawn = keys, reach, 0

    def _next(self, shape: tuple[int, ...]) -> dict[str, int]:
        width = math.prod(shape)
        self._drawn += width
        return {"width": width, "first": self._drawn - width}

    def uniform(self, *shape: int) -> Tensor:
        """New values (N, *shape) in (-1, 1)."""
        place, keys = self._next(shape), self.keys
        if place["first"]:
            return 2 * noise.uniform(keys, **place).view(-1, *shape) - 1
        # The same values as a random start in the cube around 0.5, which has a kernel.
        centre, radius = (
            self.reach.new_full(size, 0.5) for size in [(1, place["width"]), (len(keys),)]
        )
        cube = torch.full_like(keys[:, 0], rows.LINF)
        return rows.random_start(centre, cube, radius, keys).mul_(2).sub_(1).view(-1, *shape)

    def normal(self, *shape: int) -> Tensor:
        """New standard Gaussian values (N, *shape)."""
        return noise.normal(self.keys, **self._next(shape)).view(-1, *shape)


@runtime_checkable
class Threat(Protocol):
    """A set of images around each clean image `x` in [0, 1], described by a bounded parameter.

    Parameters are float tensors with a row per sample. The manual lists the optional members,
    and `fastrobust.testing.check_threat` tests a threat.
    """

    @property
    def eps(self) -> float:
        """The bound, in the parameter's unit. Default step sizes are a share of it."""
        ...

    def start(self, x: Tensor, noise: Noise | None) -> Tensor:
        """A random parameter or, without noise, the one that renders `x` itself."""
        ...

    def project(self, parameter: Tensor, x: Tensor) -> Tensor:
        """An allowed parameter near this one."""
        ...

    def render(self, parameter: Tensor, x: Tensor) -> Tensor:
        """The image in [0, 1], differentiable in the parameter."""
        ...

    def check(self, parameter: Tensor, x: Tensor) -> Tensor:
        """Whether each sample's parameter is allowed, (N,) in bool."""
        ...


def span(threat: Threat) -> float:
    """The length of a step from the centre of the set to its edge."""
    return getattr(threat, "step_span", threat.eps)


def direction(threat: Threat, grad: Tensor, parameter: Tensor, x: Tensor) -> Tensor:
    own = getattr(threat, "direction", None)
    return own(grad, parameter, x).nan_to_num(0, 0, 0) if own else grad.sign()


def check_threat_type(threat: Any) -> None:
    required = ("eps", "start", "project", "render", "check")
    missing = [name for name in required if not hasattr(threat, name)]
    if missing or isinstance(threat, type):
        detail = f" It lacks {', '.join(missing)}." if 0 < len(missing) < len(required) else ""
        raise TypeError(f"Expected a threat such as Linf(8 / 255), but got {threat!r}.{detail}")
