"""Tests a threat that a user has written. A fault in one makes models look robust."""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastrobust.attacks.lanes import start_noise
from fastrobust.engine import state
from fastrobust.engine.inputs import Batch
from fastrobust.ops import field
from fastrobust.ops.noise import row_keys
from fastrobust.threats.base import Threat, check_threat_type, direction, span
from fastrobust.threats.lpips import for_model

__all__ = ["check_threat"]

_IDENTITY_TOLERANCE = 0.01  # The median change of a pixel. JPEG and ReColor round colours a little.


class _FaultError(Exception):
    """A fault after which the other checks would mean nothing."""


def _images() -> Tensor:
    """Four images of mild colours, with black and white patches."""
    shades = nn.functional.interpolate(torch.rand(4, 1, 4, 4), 32, mode="bilinear")
    x = 0.2 + 0.5 * shades + 0.015 * torch.rand(4, 3, 32, 32)
    x[:, :, :4, :4], x[:, :, -4:, -4:] = 0, 1
    return x


def _close(first: Tensor, second: Tensor) -> bool:
    first, second = first.detach().float(), second.detach().float()
    return bool((first - second).abs().mean() <= 1e-3 * first.abs().mean() + 1e-7)


class _Inspection:
    def __init__(self, threat: Threat, x: Tensor) -> None:
        self.threat, self.x = threat, x

    def call(self, name: str, *args: Any, shape: tuple[int, ...] | None = None) -> Tensor:
        """One method's result, which must be of this shape, or else have a row for each sample."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        before = [t.detach().clone() for t in tensors]
        try:
            result = getattr(self.threat, name)(*args)
        except Exception as error:
            raise _FaultError(f"{name}() raised {error!r}.") from error
        if not all(
            torch.equal(a.nan_to_num(), b.nan_to_num())
            for a, b in zip(before, tensors, strict=True)
        ):
            raise _FaultError(f"{name}() writes to its arguments. Return a new tensor.")
        rows, kind = len(tensors[0]), "bool" if name == "check" else "float32"
        seen = (
            f"{result.dtype} {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
        )
        fits = isinstance(result, Tensor) and result.shape[:1] == (rows,)
        if not fits or result.dtype != getattr(torch, kind) or shape not in (None, result.shape):
            wanted = (
                f"of shape {tuple(shape)}" if shape else f"with a row for each of {rows} images"
            )
            raise _FaultError(f"{name}() must give a {kind} tensor {wanted}, but gave {seen}.")
        if not result.isfinite().all():
            raise _FaultError(f"{name}() gave NaN or infinity.")
        return result

    def start(self, seed: int | None) -> Tensor:
        if seed is None:
            return self.call("start", self.x, None)
        keys = row_keys(seed, torch.arange(len(self.x), device="cpu"), 0, 0).to(self.x.device)
        return self.call("start", self.x, start_noise(keys, True))

    def project(self, parameter: Tensor) -> Tensor:
        return self.call("project", parameter, self.x, shape=parameter.shape).detach()

    def render(self, parameter: Tensor) -> Tensor:
        return self.call("render", parameter, self.x, shape=self.x.shape)

    def check(self, parameter: Tensor) -> Tensor:
        return self.call("check", parameter, self.x, shape=(len(self.x),))

    def starts(self) -> Iterator[str]:
        centre, first = self.start(None), self.start(0)
        if centre.shape != first.shape:
            raise _FaultError("start() gives one shape with noise and another without.")
        change = (self.render(self.project(centre)).clamp(0, 1) - self.x).abs().median()
        if change > _IDENTITY_TOLERANCE:
            yield f"start(x, None) must render x itself, but the typical error is {change:.2g}."
        if not torch.equal(first, self.start(0)):
            yield "start() is random by itself, so seeds do not repeat. Draw only from `noise`."
        elif self.threat.eps and torch.equal(first, self.start(1)):
            yield "start() ignores `noise`, so every restart would repeat the first."

    def bounds(self) -> Iterator[str]:
        centre = self.start(None)
        far = centre + 10 * max(span(self.threat), 1) * torch.randn_like(centre)
        candidates = centre, self.start(0), far, centre + span(self.threat) * torch.randn_like(far)
        if not all(self.check(self.project(p)).all() for p in candidates):
            yield (
                "check() rejects what project() returns. They must describe one set, and check() "
                "must allow for rounding."
            )
        if _close(far, self.project(far)):
            yield "project() leaves a huge parameter as it is, so nothing bounds the search."
        elif self.check(far).all():
            yield "check() accepts a huge parameter that project() moves, so it guards nothing."
        if self.check(torch.full_like(far, math.nan)).any():
            yield "check() accepts NaN. Test that the norm is <= eps, and not that it is not > eps."

    def agreement(self) -> Iterator[str]:
        """What `check` allows, `project` must leave, or the search never gets there."""
        centre = self.project(self.start(None))
        rest, reach = self.render(centre), 10 * max(span(self.threat), 1)
        edges = [self.project(centre + reach * way) for way in (1, -1, torch.randn_like(centre))]
        for edge, share in itertools.product(edges, (-1, 0.3, 2, 8)):
            point = centre.lerp(edge, share)
            if (allowed := self.check(point)).any():
                image, projected = self.render(point), self.render(self.project(point))
                lost, whole = ((image - z).abs().flatten(1).mean(1) for z in (projected, rest))
                if (allowed & (lost > 0.4 * whole + 1e-4)).any():
                    yield (
                        "project() moves a parameter that check() allows, so searches miss part of "
                        "the set, or check() is too lenient."
                    )
                    return

    def independence(self) -> Iterator[str]:
        inside, alone = self.project(self.start(0)), _Inspection(self.threat, self.x[-1:])
        outside = 2 * inside - self.start(None) + span(self.threat) * torch.randn_like(inside)
        slope = torch.randn_like(inside)
        slope[0] *= 100
        given = {"project": [outside], "render": [inside], "penalty": [inside]}
        for name, args in (
            given | {"direction": [slope, inside], "vertex": [slope, inside]}
        ).items():
            if hasattr(self.threat, name):
                whole = self.call(name, *args, self.x)
                if not _close(whole, self.call(name, *args, self.x)):
                    yield f"{name}() gives another result each time, so nothing could be repeated."
                elif not _close(whole[-1:], alone.call(name, *(a[-1:] for a in args), alone.x)):
                    yield f"{name}() mixes the samples of a batch. Reduce over each row alone."
        inside[0] = math.nan
        if len(inside) > 1 and self.check(inside)[-1] != alone.check(inside[-1:])[0]:
            yield "check() mixes the samples of a batch. Reduce over each row alone."

    def climb(self, parameter: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A linear goal's value and gradient."""
        parameter = parameter.detach().requires_grad_()
        goal = (field.clip(self.render(parameter), 0, 1) * weights).sum()
        if not goal.requires_grad:
            return goal, torch.zeros_like(parameter)
        return goal.detach(), torch.autograd.grad(goal, parameter, materialize_grads=True)[0]

    def gradient(self) -> Iterator[str]:
        weights, starts = torch.randn_like(self.x), [self.project(self.start(n)) for n in range(4)]
        slopes = torch.cat([self.climb(start, weights)[1] for start in starts])
        clean = self.climb(self.project(self.start(None)), weights)[1].nan_to_num(0, 0, 0)
        if not slopes.isfinite().all() or not slopes.any():
            raise _FaultError(
                "render() has a zero or NaN gradient in the parameter. Look for detach(), "
                "rounding, NumPy, or a root or a division at 0."
            )
        if not clean.any() and not getattr(self.threat, "pgd_random_start", True):
            yield "render() has no gradient at the clean image, where pgd_random_start begins."
        mixed = starts[0].where(slopes.any(0), starts[1])
        unseen, whole = (
            (self.render(p) - self.render(starts[0])).abs() for p in (mixed, starts[1])
        )
        if unseen.mean() > 0.1 * whole.mean():
            yield "Part of the parameter changes the image but has no gradient. Look for detach()."
        if hasattr(self.threat, "penalty"):
            cost = self.call("penalty", starts[0].requires_grad_(), self.x, shape=(len(self.x),))
            if not cost.requires_grad and cost.any():
                yield "penalty() has no gradient in the parameter, so searches ignore it."

    def steps(self) -> Iterator[str]:
        threat, weights, start = self.threat, torch.randn_like(self.x), self.project(self.start(0))
        goal, slope = self.climb(start, weights)
        if hasattr(threat, "direction"):
            both = (
                self.call("direction", s, start, self.x, shape=start.shape)
                for s in (slope, slope / 64)
            )
            if not _close(*both):
                yield "direction() scales with the gradient, so small logits stall it."
        if hasattr(threat, "vertex"):
            vertex = self.call("vertex", slope, start, self.x, shape=start.shape)
            if not ((vertex - start) * slope).sum() > 0:
                yield "vertex() does not lie uphill."
        heading = span(threat) * direction(threat, slope, start, self.x)
        ahead = (self.climb(self.project(start + heading / 4**n), weights)[0] for n in range(1, 5))
        if not max(ahead) > goal:
            yield "Steps do not raise a linear goal. Check direction(), and the scale of eps."


def _faults(threat: Any, x: Tensor, model: nn.Module | None) -> Iterator[str]:
    try:
        check_threat_type(threat)
    except TypeError as error:
        raise _FaultError(error) from None
    if not isinstance(threat.eps, int | float) or not 0 < threat.eps < math.inf:
        raise _FaultError(f"eps must be a positive, finite number here, but is {threat.eps!r}.")
    inspection = _Inspection(threat if model is None else for_model(threat, model), x)
    yield from inspection.starts()
    yield from inspection.bounds()
    yield from inspection.agreement()
    yield from inspection.independence()
    yield from inspection.gradient()
    yield from inspection.steps()
    if getattr(threat, "recordable", False) and not isinstance(threat, Hashable):
        yield "A recordable threat must be hashable. Use @dataclass(frozen=True)."


def check_threat(threat: Any, x: Any = None, *, model: nn.Module | None = None) -> None:
    """Raise an `AssertionError` that lists what is wrong with a threat, if anything is.

    Args:
        x: A few images in [0, 1] that the threat is meant for. By default they are 3 x 32 x 32.
        model: For ``LPIPS(features="self")``.
    """
    faults, cause = [], None
    pixels = None if x is None else Batch.of(nn.Identity(), x).pixels
    device = torch.device("cpu") if pixels is None else pixels.device
    with state.differentiable(), state.seeded(0, device), state.exact(device):
        try:
            for fault in _faults(threat, _images() if pixels is None else pixels, model):
                faults.append(fault)
        except _FaultError as error:
            faults, cause = [*faults, str(error)], error.__cause__
    if faults:
        listed = "".join(f"\n- {fault}" for fault in faults)
        raise AssertionError(f"{threat!r} is not a sound threat:{listed}") from cause
