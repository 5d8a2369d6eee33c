"""The update rules of searches in LPIPS. All but the default are from Laidlaw et al. (2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrobust.attacks.job import Job
from fastrobust.attacks.lanes import Lanes, Rule, has_slope, start_noise
from fastrobust.threats.lpips import Held, Ruler, lengths, unit

_PROBE = 0.1  # The length in pixels over which a direction's effect on the features is measured.
_DEPTH = 0.2  # The authors' projection aims 0.1 inside their bound of 0.5.
_ENOUGH = 1.0  # LPA and PPGD ignore a margin beyond this.
_STIFFNESS, _LAST_SHARE = 3.0, 0.05


class _Perceptual(Lanes):
    """Points that may leave the set. Only those inside count, and the last is projected."""

    _START = 1.0  # The radii within which it starts. Steps are too short to come in from afar.

    def __init__(self, x: Tensor, keys: Tensor, job: Job) -> None:
        assert isinstance(job.threat, Held)
        self._job, self._threat, self._eps = job, job.threat, job.threat.eps
        self._ruler = Ruler.around(job.threat.embed, x, job.goal.lanes)
        noise = start_noise(keys, True) if job.random_start else None
        self._place(job.threat.start(self._ruler.x, noise))
        for _ in range(3):
            if (share := (self._START * self._eps / self._distance).nan_to_num(1)).min() < 1:
                self._place(self._ruler.x.lerp(self.parameter, share.clamp(max=1)))

    def _place(self, z: Tensor) -> None:
        self.parameter = z.where(self._ruler.free, self._ruler.x)
        self._point = self._ruler.at(self.parameter)

    def _moved(self, grad: Tensor) -> Tensor:
        return has_slope(grad * self._ruler.free) & self._ruler.sound

    @property
    def _distance(self) -> Tensor:
        return self._point.distance.detach()

    def rate(self, score: Tensor, success: Tensor) -> tuple[Tensor, Tensor]:
        boxed = (self.parameter == self.parameter.clamp(0, 1)).flatten(1).all(1)
        inside = (boxed & (self._distance.flatten() <= self._eps)).view(-1, len(score)).all(0)
        self._margin, self._broken = score.view(-1, 1, 1, 1), success & inside
        return score.where(inside, -torch.inf), self._broken

    def allowed(self, parameter: Tensor) -> Tensor:
        """On the user's own network, which the evaluator's check will ask."""
        x = self._ruler.x[: len(parameter)]
        return torch.stack([self._threat.given.project(z, x) for z in parameter.unbind(1)], 1)

    def _advance(self, step: int, z: Tensor, depth: float = 0.01) -> None:
        last = step + 1 == self._job.steps
        self._place(self._ruler.project(z, self._eps, depth) if last else z.clamp(0, 1))

    def _stride(self, towards: Tensor, size: float, floor: float = 1e-8) -> Tensor:
        """The move along a direction that is `size` long in LPIPS."""
        heading, z = unit(towards * self._ruler.free), self.parameter
        rate = self._ruler.between(z + _PROBE * heading, self._point.features.detach()) / _PROBE
        return size / (rate + floor) * heading

    def _penalised(self, grad: Tensor, weight: Tensor | float) -> Tensor:
        """The gradient of the goal less `weight` times the excess distance."""
        return (
            grad.nan_to_num(0, 0, 0) - weight * (self._distance > self._eps) * self._point.slope()
        )


class SurfaceLanes(_Perceptual):
    """Steps with momentum, whose multiplier on the distance holds them near the set's surface.

    Only the direction of the goal's gradient matters, so the logits' scale does not.
    """

    _START = 0.5

    def __init__(self, x: Tensor, keys: Tensor, job: Job) -> None:
        super().__init__(x, keys, job)
        self._velocity = torch.zeros_like(self.parameter)

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        job, z, up, normal = (
            self._job,
            self.parameter,
            unit(grad * self._ruler.free),
            unit(self._point.slope()),
        )
        free = ((z > 0) | (up > 0)) & ((z < 1) | (up < 0))
        tangent = (up * normal).sum((1, 2, 3), keepdim=True).clamp(min=0.02)
        excess = (self._distance / self._eps).nan_to_num(1, 1) - 1
        weight = (tangent + _STIFFNESS * excess).clamp(min=0)
        momentum = 0.9 if job.steps >= 50 else 0.8
        self._velocity = momentum * self._velocity + up * free - weight * normal
        usual = self._eps * min(max(20 / job.steps, 0.5), 2) * _LAST_SHARE ** (step / job.steps)
        size = usual if job.step_size is None else job.size(step)
        self._advance(step, z + self._stride(self._velocity, size))
        return self._moved(grad)


class _FastLagrangian(_Perceptual):
    def rate(self, score: Tensor, success: Tensor) -> tuple[Tensor, Tensor]:
        return score, success

    def allowed(self, parameter: Tensor) -> Tensor:
        return parameter

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        growth = 10 ** (step / self._job.steps)
        move = self._stride(self._penalised(grad, growth), self._eps / growth, 1e-4)
        self._place((self.parameter + move).clamp(0, 1))
        return self._moved(grad)


@dataclass(frozen=True)
class FastLagrangian(Rule):
    """Fast-LPA or, for the variation, Fast-LPV. Its bound is soft."""

    watches = False

    def begin(self, x: Tensor, keys: Tensor, table: Tensor) -> Lanes:
        return _FastLagrangian(x, keys, self)


class _Lagrangian(_Perceptual):
    def __init__(self, x: Tensor, keys: Tensor, job: "Lagrangian") -> None:
        super().__init__(x, keys, job)
        self._round, self._weight = job.steps // job.rounds, torch.full_like(self._distance, 0.01)
        self._live = torch.ones_like(self._weight, dtype=torch.bool)

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        if step and not step % self._round:
            self._weight = self._weight.where(self._distance < self._eps, self._weight * 10)
        size = self._eps * 0.1 ** (step % self._round / self._round)
        move = self._stride(self._penalised(grad * (self._margin < _ENOUGH), self._weight), size)
        self._advance(step, self.parameter + move.where(self._live, 0), _DEPTH)
        self._live &= ~self._broken.view_as(self._live)
        return self._moved(grad)


@dataclass(frozen=True)
class Lagrangian(Rule):
    """LPA. `steps` counts those of all the rounds."""

    rounds: int = 1

    def begin(self, x: Tensor, keys: Tensor, table: Tensor) -> Lanes:
        return _Lagrangian(x, keys, self)


class _Natural(_Perceptual):
    _ITERATIONS, _DIFFERENCE, _SOLVED, _FLAT = 5, 1e-3, 0.1, 1e-4

    def _push(self, v: Tensor) -> Tensor:
        """The features' Jacobian times `v`, by a forward difference."""
        with torch.no_grad():
            ahead = self._ruler.embed(self.parameter + self._DIFFERENCE * v)
            return (ahead - self._point.features) / self._DIFFERENCE

    def _solve(self, grad: Tensor) -> Tensor:
        """Conjugate gradients on the normal equations. Each sample stops on its own residual."""
        point, v, residual, heading = self._point, torch.zeros_like(grad), grad, grad
        square = lengths(residual) ** 2
        for iteration in range(self._ITERATIONS):
            live = square >= (self._SOLVED if iteration else 0)
            if not live.any():
                break
            (bent,) = torch.autograd.grad(point.features, point.image, self._push(heading), True)
            bent = bent * self._ruler.free
            share = square / (heading * bent).sum((1, 2, 3), keepdim=True)
            share = share.nan_to_num(0, 0, 0) * live
            v, residual = v + share * heading, residual - share * bent
            square, before = lengths(residual) ** 2, square
            heading = residual + (square / before).nan_to_num(0, 0, 0) * heading
        return v

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        grad = grad.nan_to_num(0, 0, 0) * self._ruler.free
        steep = lengths(grad) >= self._FLAT
        v = self._solve(grad * (steep & (self._margin < _ENOUGH)))
        size = 2 * self._eps / self._job.steps / lengths(self._push(v))[..., None, None]
        z = self.parameter + (size * v).nan_to_num(0, 0, 0)
        self._place(self._ruler.project(z, self._eps, _DEPTH))
        return self._moved(grad * steep)


@dataclass(frozen=True)
class Natural(Rule):
    """PPGD: steepest ascent in the features' own metric."""

    def begin(self, x: Tensor, keys: Tensor, table: Tensor) -> Lanes:
        return _Natural(x, keys, self)
