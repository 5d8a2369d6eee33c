"""Tests a threat that a user has written. A fault in one makes models look robust."""

import math
from collections.abc import Iterator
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

_IDENTITY_TOLERANCE = 0.02  # The mean change of a pixel. JPEG and ReColor round colours a little.


class _FaultError(Exception):
    """A fault after which the other checks would mean nothing."""


def _images() -> Tensor:
    """Four images of mild colours, with black and white patches."""
    x = 0.2 + 0.5 * torch.rand(4, 1, 32, 32) + 0.03 * torch.rand(4, 3, 32, 32)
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
        change = (self.render(self.project(centre)).clamp(0, 1) - self.x).abs().mean()
        if change > _IDENTITY_TOLERANCE:
            yield f"start(x, None) must render x itself, but the mean error is {change:.2g}."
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

    def independence(self) -> Iterator[str]:
        inside, alone = self.project(self.start(0)), _Inspection(self.threat, self.x[-1:])
        outside = 2 * inside - self.start(None) + span(self.threat) * torch.randn_like(inside)
        for name, parameter in (("project", outside), ("render", inside)):
            whole, last = getattr(self, name)(parameter), getattr(alone, name)(parameter[-1:])
            if not _close(whole, getattr(self, name)(parameter)):
                yield f"{name}() gives another result each time, so a break could not be repeated."
            elif not _close(whole[-1:], last):
                yield f"{name}() mixes the samples of a batch. Reduce over each row alone."
        inside[0] = math.nan
        if len(inside) > 1 and self.check(inside)[-1] != alone.check(inside[-1:])[0]:
            yield "check() mixes the samples of a batch. Reduce over each row alone."

    def ascent(self) -> Iterator[str]:
        """Climbs a random linear goal."""
        weights, parameter = torch.randn_like(self.x), self.project(self.start(0))
        if hasattr(self.threat, "penalty"):
            cost = self.call("penalty", parameter.requires_grad_(), self.x, shape=(len(self.x),))
            if not cost.requires_grad and cost.any():
                yield "penalty() has no gradient in the parameter, so searches ignore it."
        scores = []
        for step in range(6):
            image = field.clip(self.render(parameter.requires_grad_()), 0, 1)
            scores.append((image * weights).sum())
            slope = torch.zeros_like(parameter)
            if image.requires_grad:
                (slope,) = torch.autograd.grad(scores[-1], parameter, materialize_grads=True)
            if not step and not (
                slope.isfinite().all() and slope.reshape(len(slope), -1).any(1).all()
            ):
                yield (
                    "render() has a zero or NaN gradient in the parameter. Look for detach(), "
                    "rounding, NumPy, or a root or a division at 0."
                )
                return
            parameter, slope = parameter.detach(), slope.nan_to_num(0, 0, 0)
            if hasattr(self.threat, "direction"):
                self.call("direction", slope, parameter, self.x, shape=parameter.shape)
            heading = direction(self.threat, slope, parameter, self.x)
            parameter = self.project(parameter + span(self.threat) / 4 * heading)
        if not max(scores[1:]) > scores[0]:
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
    yield from inspection.independence()
    yield from inspection.ascent()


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
