"""Lanes whose parameter is not the image: any threat's by autograd, StAdv's and ReColor's fused."""

import torch
from torch import Tensor

from fastrobust.attacks.goals import Misclassify, Separate
from fastrobust.attacks.job import Job
from fastrobust.attacks.lanes import Lanes, has_slope, start_noise
from fastrobust.engine import state
from fastrobust.ops import field, flow, lattice
from fastrobust.threats import ReColor, StAdv
from fastrobust.threats.base import direction

_SMALL, _USUAL = 1.0, 10.0  # Spans of a sample's logits.


class Rendered(Lanes):
    """The lanes of one job. Its threat's methods run in float32, whatever the network does."""

    _image: Tensor
    _stretch: Tensor | None = None

    def __init__(self, x: Tensor, keys: Tensor, job: Job) -> None:
        self._job, self._threat = job, job.threat
        self._x = torch.cat([x] * job.goal.lanes)
        source = start_noise(keys, isinstance(job.goal, Separate)) if job.random_start else None
        with state.exact(x.device):
            self._begin(self._threat.project(self._threat.start(self._x, source), self._x))
        self._moments = field.new_moments(self.parameter, job.rule == "adam")

    def _begin(self, parameter: Tensor) -> None:
        raise NotImplementedError

    def render(self, count: int) -> Tensor:
        return self._image.detach()[:count]

    def weigh(self, ascent: Tensor, logits: Tensor) -> Tensor:
        """The papers' penalties are in logits, and would stop all movement on tiny ones."""
        if not isinstance(self._threat, StAdv | ReColor) or not isinstance(
            self._job.goal, Misclassify
        ):
            return ascent
        if self._stretch is None:
            low, high = logits.aminmax(dim=1, keepdim=True)
            self._stretch = torch.where(
                (high - low < _SMALL) & (high > low), _USUAL / (high - low), 1
            )
        return ascent * self._stretch

    def _update(self, step: int) -> field.Update:
        assert isinstance(self._threat, StAdv | ReColor)
        tau = self._threat.weight * self._job.penalized
        return field.Update(step, self._job.size(step), tau, self._threat.eps)


class ThreatLanes(Rendered):
    def _begin(self, parameter: Tensor) -> None:
        self.parameter = parameter.detach().requires_grad_()
        self._image = field.clip(self._threat.render(self.parameter, self._x), 0, 1)
        penalty = getattr(self._threat, "penalty", None) if self._job.penalized else None
        self._penalty = penalty(self.parameter, self._x) if penalty else None

    def rate(self, score: Tensor, success: Tensor) -> tuple[Tensor, Tensor]:
        if self._penalty is not None:
            score = score - self._penalty.detach().view(-1, len(score)).sum(0)
        return score, success

    def _slope(self, output: Tensor | None, start: Tensor | None = None) -> Tensor:
        if output is None or not output.requires_grad:  # A render with no gradient has a dead one.
            return torch.zeros_like(self.parameter)
        (slope,) = torch.autograd.grad(output, self.parameter, start, True, materialize_grads=True)
        return slope.nan_to_num(0, 0, 0)

    def _stepped(self, step: int, slope: Tensor) -> Tensor:
        job, parameter = self._job, self.parameter.detach()
        if job.rule == "adam":
            update = field.Update(step, job.size(step))
            parameter, self._moments = field.ascend(parameter, slope, self._moments, update)
            return parameter
        if job.rule == "frank_wolfe":
            vertex = self._threat.vertex(slope, parameter, self._x)  # type: ignore[attr-defined]
            return parameter.lerp(vertex, 1 / (step + 1))
        heading = direction(self._threat, slope, parameter, self._x)
        return parameter.add(heading, alpha=job.size(step))

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        with state.exact(grad.device):
            slope = self._slope(self._image, grad)
            moved = has_slope(slope)
            if self._job.rule == "two_sided":  # The slope beyond a kink at 0, fading with time.
                mirrored = self._threat.render(-self.parameter, self._x)
                slope = slope - (1 - step / self._job.steps) * self._slope(mirrored, grad)
            if self._penalty is not None:
                slope = slope - self._slope(self._penalty.sum())
            self._begin(self._threat.project(self._stepped(step, slope), self._x))
        return moved


class FlowLanes(Rendered):
    """StAdv: one launch from the image's gradient to the next image."""

    def __init__(self, x: Tensor, keys: Tensor, job: Job) -> None:
        super().__init__(x, keys, job)
        self._moments = field.new_moments(self.parameter.movedim(3, 1), job.rule == "adam")

    def _begin(self, parameter: Tensor) -> None:
        self.parameter, self._image = parameter, self._threat.render(parameter, self._x)

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        assert isinstance(self._threat, StAdv)
        planes, unit = self.parameter.movedim(3, 1), self._threat.unit(self._x)
        x, update = self._x, self._update(step)
        if self._job.rule == "two_sided":
            planes, self._image, moved = flow.corner_step(x, planes, grad, unit, update)
        else:
            stepped = flow.flow_step(x, planes, grad, self._moments, unit, update)
            planes, self._image, moved, self._moments = stepped
        self.parameter = planes.movedim(1, 3)
        return moved > 0


class LatticeLanes(Rendered):
    """ReColor: each pixel's cell is found once, and the nodes move in one launch."""

    def _begin(self, parameter: Tensor) -> None:
        self._cells = lattice.Cells.of(self._x)
        self._place(parameter)

    def _place(self, offsets: Tensor) -> None:
        self.parameter = offsets.requires_grad_()
        self._image = self._cells.paint(offsets).view(self._x.shape)

    def move(self, step: int, grad: Tensor, score: Tensor | None) -> Tensor:
        (slope,) = torch.autograd.grad(self._image, self.parameter, grad)
        offsets, self._moments = lattice.lattice_step(
            self.parameter.detach(), slope, self._moments, self._update(step)
        )
        self._place(offsets)
        return has_slope(grad)
