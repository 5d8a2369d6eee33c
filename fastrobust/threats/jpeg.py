"""Changes to an image's JPEG coefficients (Kang et al., 2019). Nothing is rounded."""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from fastrobust.checks import check_choice
from fastrobust.ops import field
from fastrobust.threats.base import Noise
from fastrobust.threats.cube import Cube, check_planes, peak_scaled
from fastrobust.threats.lp import L1

_CAP = 2.0  # One whole quantum.
# fmt: off
# The example tables of the JPEG standard (ITU-T T.81, annex K), which are quality 50.
_LUMA = (
    16, 11, 10, 16, 24, 40, 51, 61,      12, 12, 14, 19, 26, 58, 60, 55,
    14, 13, 16, 24, 40, 57, 69, 56,      14, 17, 22, 29, 51, 87, 80, 62,
    18, 22, 37, 56, 68, 109, 103, 77,    24, 35, 55, 64, 81, 104, 113, 92,
    49, 64, 78, 87, 103, 121, 120, 101,  72, 92, 95, 98, 112, 100, 103, 99,
)
_CHROMA = (
    17, 18, 24, 47, 99, 99, 99, 99,      18, 21, 26, 66, 99, 99, 99, 99,
    24, 26, 56, 99, 99, 99, 99, 99,      47, 66, 99, 99, 99, 99, 99, 99,
) + (99,) * 32
# fmt: on


@functools.cache
@torch.inference_mode(False)
def _patterns(device: torch.device, dtype: torch.dtype) -> Tensor:
    """The 8 x 8 block (2, 64, 64) that one unit of each luma and chroma coefficient adds."""
    steps = torch.arange(8, dtype=torch.float64, device="cpu")
    waves = (math.pi * steps[:, None] * (steps + 0.5) / 8).cos()
    waves = F.normalize(waves)
    quanta = steps.new_tensor([_LUMA, _CHROMA])[:, :, None] / 255
    return (quanta / 2 * torch.kron(waves, waves)).to(device, dtype)


def _planes(shifts: Tensor, patterns: Tensor, height: int, width: int) -> Tensor:
    blocks = shifts.unflatten(1, (-1, height // 8, width // 8, 64)) @ patterns
    return blocks.unflatten(4, (8, 8)).transpose(3, 4).reshape(len(shifts), -1, height, width)


@dataclass(frozen=True, repr=False)
class JPEG(Cube):
    """Shifts the DCT coefficients of the image in YCbCr, with chroma averaged over 2 x 2 pixels.

    The parameter (N, 1.5 H W) holds Y's blocks, then Cb's and Cr's. Its unit is half of the
    coefficient's quantum at quality 50. H and W must be multiples of 16.

    Attributes:
        norm: ``"linf"`` bounds each shift by `eps`. ``"l1"`` bounds their sum by it, and each by 2.
    """

    _: KW_ONLY
    norm: str = "linf"

    recordable: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("norm", self.norm, ("linf", "l1"))

    def __repr__(self) -> str:
        return f"JPEG({self.eps:g} half quanta in {self.norm})"

    @property
    def pgd_rule(self) -> str:
        return "frank_wolfe" if self.norm == "l1" else "step"

    @property
    def step_span(self) -> float:
        return min(self.eps, 2 * _CAP) if self.norm == "l1" else self.eps

    def start(self, x: Tensor, noise: Noise | None) -> Tensor:
        check_planes(self, x, colour=True)
        if x.shape[2] % 16 or x.shape[3] % 16:
            raise ValueError(
                f"{self!r} needs a height and a width that are multiples of 16, but these images "
                f"are {x.shape[2]} x {x.shape[3]}. Pad, crop or resize them."
            )
        width = x[0].numel() // 2
        if noise is None:
            return x.new_zeros(len(x), width)
        if self.norm == "linf":
            return self.eps * noise.uniform(width)
        draws = noise.uniform(width + 1)  # With one spare, the shares are uniform in the ball.
        return self.eps * F.normalize(draws.abs().log() * draws.sign(), 1)[:, :width]

    def _as_image(self, shifts: Tensor) -> tuple[L1, Tensor, Tensor]:
        """The l1 set, as an l1 ball within the box [0, 1]."""
        return L1(self.eps / (2 * _CAP)), shifts / (2 * _CAP) + 0.5, torch.full_like(shifts, 0.5)

    def project(self, parameter: Tensor, x: Tensor) -> Tensor:
        if self.norm == "linf":
            return super().project(parameter, x)
        ball, z, centre = self._as_image(parameter)
        return (ball.project(z, centre) - 0.5) * (2 * _CAP)

    def check(self, parameter: Tensor, x: Tensor) -> Tensor:
        if self.norm == "linf":
            return super().check(parameter, x)
        ball, z, centre = self._as_image(parameter)
        return ball.check(z, centre)

    def direction(self, grad: Tensor, parameter: Tensor, x: Tensor) -> Tensor:
        return peak_scaled(grad) if self.norm == "l1" else grad.sign()

    def vertex(self, grad: Tensor, parameter: Tensor, x: Tensor) -> Tensor:
        """In l1 it spends the budget on the steepest coefficients first."""
        if self.norm == "linf":
            return self.eps * grad.sign()
        most = min(math.ceil(self.eps) * 4, grad.shape[1])
        order = grad.abs().topk(most).indices
        sign = grad.gather(1, order).sign()
        room = _CAP - sign * parameter.gather(1, order)
        spent = (self.eps - room.cumsum(1) + room).clamp(min=0).minimum(room)
        return torch.zeros_like(grad).scatter_(1, order, sign * spent)

    def render(self, parameter: Tensor, x: Tensor) -> Tensor:
        (height, width), patterns = x.shape[2:], _patterns(x.device, x.dtype)
        red, green, blue = x.split(1, 1)
        luma = 0.299 * red + 0.587 * green + 0.114 * blue
        chroma = F.avg_pool2d(torch.cat([(blue - luma) / 1.772, (red - luma) / 1.402], 1), 2)
        fine, coarse = parameter.tensor_split([height * width], 1)
        luma = luma + _planes(fine, patterns[0], height, width)
        chroma = chroma + _planes(coarse, patterns[1], height // 2, width // 2)
        cb, cr = F.interpolate(chroma, scale_factor=2).split(1, 1)
        colour = torch.cat([1.402 * cr, -0.344136 * cb - 0.714136 * cr, 1.772 * cb], 1)
        return field.clip(luma + colour, 0, 1)
