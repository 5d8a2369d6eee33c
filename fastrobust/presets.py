"""The attacks of Ibrahim et al. and Dai et al. (2022), tuned as there, to reproduce their tables.

They are not this library's defaults, and some are weak: the REx paper's P1 is close to noise.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastrobust import ops
from fastrobust.attacks.apgd import APGD
from fastrobust.attacks.carlini_wagner import CW2
from fastrobust.attacks.configured import Configured
from fastrobust.attacks.deepfool import DeepFool
from fastrobust.attacks.goals import Goal
from fastrobust.attacks.job import Job
from fastrobust.attacks.msd import MSDAttack
from fastrobust.attacks.pgd import PGD
from fastrobust.threats import JPEG, L1, L2, Elastic, Linf, Noise, ReColor, StAdv, Wasserstein

__all__ = [
    "ATVR_SOURCES",
    "ATVR_TARGETS",
    "REX_CIFAR10",
    "REX_CIFAR10_TUNED",
    "REX_MNIST",
    "REX_TARGETS",
    "PaperPGD",
    "Tunings",
]

_OVERSHOOT = 1.02  # The authors' DeepFool reaches this many times the paper's radius.


class _OnePixel(L1):
    """Steps move the steepest pixel, even if it is at the box's edge. Then ball, then box."""

    def direction(self, grad: Tensor, z: Tensor, x: Tensor) -> Tensor:
        flat = grad.flatten(1)
        steepest = flat.abs().max(1, keepdim=True).indices
        step = torch.zeros_like(flat).scatter_(1, steepest, flat.gather(1, steepest).sign())
        return step.view(z.shape)

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        # Scaled to a radius of at most 1, magnitudes around 0 never meet the box.
        offset, scale = z - x, 2.0 ** math.ceil(math.log2(max(self.eps, 1)))
        kept = ops.project(offset.abs() / scale, torch.zeros_like(x), L1(self.eps / scale))
        return x.add(kept.copysign_(offset), alpha=scale).clamp_(0, 1)


class _BoxFirst(L2):
    """Starts towards a uniform image, and projects onto the box and then the ball."""

    def start(self, x: Tensor, noise: Noise | None) -> Tensor:
        return x.clone() if noise is None else (noise.uniform(*x.shape[1:]) + 1) / 2

    def project(self, z: Tensor, x: Tensor) -> Tensor:
        return super().project(z.clamp(0, 1), x)


@dataclass(frozen=True, repr=False, kw_only=True)
class PaperPGD(PGD):
    """PGD with the l1 and l2 steps of the REx authors' code, which are weaker than `PGD`'s.

    Attributes:
        msd_step: The length of MSD's step in this l1 ball, which moves 5 to 20 pixels.
    """

    keep: str = "last"
    msd_step: float | None = None

    def job_in_msd(self) -> Job:
        sparse = self.msd_step is not None
        size, pixels = (self.msd_step, (5, 20)) if sparse else (self.step_size, self.pixels)
        return PGD(self.threat, step_size=size, schedule=self.schedule, pixels=pixels).job()

    def job(self, goal: Goal | None = None) -> Job:
        job, kind = super().job(goal), {L1: _OnePixel, L2: _BoxFirst}.get(type(self.threat))  # type: ignore[arg-type]
        return replace(job, threat=kind(self.threat.eps), widen=1.0) if kind else job


@dataclass(frozen=True)
class Tunings:
    """One data set's attacks. The `_hard` ones have a bullet in the paper, and stay unseen."""

    p1: PGD | APGD
    p2: PGD
    pinf: PGD
    deepfool: DeepFool
    cw2: CW2
    msd: MSDAttack
    pinf_hard: PGD
    deepfool_hard: DeepFool
    cw2_hard: CW2

    def _named(self, *names: str) -> dict[str, Configured]:
        return {name: getattr(self, name) for name in names}

    @property
    def pgds(self) -> dict[str, Configured]:
        """The domains of the paper's Avg_PGDs and Avg+REx_PGDs, beside the clean data."""
        return self._named("p1", "p2", "pinf")

    @property
    def mixed(self) -> dict[str, Configured]:
        """The domains of its Avg and Avg+REx."""
        return self._named("pinf", "deepfool", "cw2")

    @property
    def unseen(self) -> dict[str, Configured]:
        return self._named("pinf_hard", "deepfool_hard", "cw2_hard")

    @property
    def corrected(self) -> "Tunings":
        """With APGD for P1, and DeepFool within the paper's radius."""

        def within(attack: DeepFool) -> DeepFool:
            return replace(attack, threat=Linf(attack.threat.eps / _OVERSHOOT))

        return replace(
            self,
            p1=APGD(self.p1.threat, steps=self.p1.steps),
            deepfool=within(self.deepfool),
            deepfool_hard=within(self.deepfool_hard),
        )


def _pgds(
    radii: tuple[float, float, float], sizes: tuple[float, float, float], steps: int, sparse: float
) -> dict[str, Any]:
    """P1, P2, P-infinity, and MSD with l1 steps of length `sparse`."""
    balls = zip((L1, L2, Linf), radii, sizes, strict=True)
    p1, p2, pinf = (PaperPGD(ball(eps), steps=steps, step_size=size) for ball, eps, size in balls)
    p1 = replace(p1, msd_step=sparse)
    return {"p1": p1, "p2": p2, "pinf": pinf, "msd": MSDAttack([p1, p2, pinf])}


def _deepfool(eps: float, steps: int) -> DeepFool:
    return DeepFool(Linf(_OVERSHOOT * eps), steps=steps)


REX_MNIST = Tunings(
    **_pgds((10, 2, 0.3), (0.5, 0.1, 0.01), steps=40, sparse=0.5),
    deepfool=_deepfool(0.11, 30),
    cw2=CW2(steps=20, lr=0.1, rounds=5),
    pinf_hard=PaperPGD(Linf(0.4), steps=40, step_size=0.033),
    deepfool_hard=_deepfool(0.4, 50),
    cw2_hard=CW2(steps=30, lr=0.12, rounds=7),
)
REX_CIFAR10 = Tunings(
    **_pgds((10, 0.5, 8 / 255), (2 / 255,) * 3, steps=40, sparse=20 * 2 / 255),
    deepfool=_deepfool(0.011, 30),
    cw2=CW2(steps=20, lr=0.01, rounds=5),
    pinf_hard=PaperPGD(Linf(12 / 255), steps=70, step_size=2 / 255),
    deepfool_hard=_deepfool(8 / 255, 50),
    cw2_hard=CW2(steps=30, lr=0.012, rounds=7),
)
# For training only. The paper tests these models with REX_CIFAR10.
REX_CIFAR10_TUNED = replace(
    REX_CIFAR10,
    **_pgds((10, 0.5, 8 / 255), (20 / 255, 15 / 255, 2 / 255), steps=10, sparse=20 * 20 / 255),
)


def _adam(threat: StAdv | ReColor, lr: float, steps: int = 100) -> PGD:
    return PGD(threat, steps=steps, step_size=lr, loss="margin", keep="last")


def _signed(threat: JPEG | Elastic) -> PGD:
    return PGD(threat, steps=20, step_size=threat.eps / math.sqrt(20), keep="last")


def _transported(eps: float) -> PGD:
    return PGD(Wasserstein(eps), steps=300, step_size=0.01, keep="last")


# Single runs, scored on their last iterate.
ATVR_TARGETS = {
    "stadv": _adam(StAdv(0.05), 0.01),
    "recolor": _adam(ReColor(0.06), 0.001),
    "jpeg_linf": _signed(JPEG(0.125)),
    "jpeg_l1": PGD(JPEG(64, norm="l1"), steps=20, keep="last"),
    "elastic": _signed(Elastic(0.25, zoom=True)),
    "wasserstein_0.007": _transported(0.007),
    "wasserstein_0.01": _transported(0.01),
}
REX_TARGETS = {
    "stadv": _adam(StAdv(0.05, tau=0.05), 0.001),
    "recolor": _adam(ReColor(0.06, tau=0.05), 0.001),
}
# For training: the attack, and the search for the variation pair.
ATVR_SOURCES = {
    name: (_adam(threat, lr, 10), PGD(threat, steps=10, step_size=1 / 255, keep="last"))
    for name, threat, lr in (("stadv", StAdv(0.03), 0.01), ("recolor", ReColor(0.04), 0.001))
}
