"""Launches the operations of csrc/sites.h, whose one source is built for the CPU and for CUDA."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastrobust.ops import memory
from fastrobust.ops.field import Update
from fastrobust.ops.flow import Unit

_MOST_SITES = 2**24  # Places are counted in float32.


def addresses(*args: Any) -> list[Any]:
    """Tensors by address, with 0 for an absent one."""
    return [a.data_ptr() if isinstance(a, Tensor) else 0 if a is None else a for a in args]


def _new(like: Tensor, *shape: int) -> Tensor:
    return memory.empty(*shape) if like.is_cpu else like.new_empty(shape)


def _source(x: Tensor, unit: Unit) -> tuple:
    return x.contiguous(), *x.shape, *map(float, unit)


def _update(moments: Tensor, update: Update) -> tuple[tuple, Tensor]:
    """The arguments of csrc's Update and the bound, and the buffer for the new moments."""
    new = _new(moments, *moments.shape)
    held = (*moments.contiguous(), *new) if len(moments) else (None,) * 4
    factors = update.adam if len(moments) else (update.size, 1)
    return (*held, *map(float, (*factors, update.tau, update.eps))), new


@dataclass(frozen=True)
class Sites:
    """The fast versions on one device.

    Attributes:
        launch: Takes an operation's name, its arguments, the rows and the sites in a row. None if
            nothing was built for the device.
    """

    launch: Callable[..., None] | None

    def _takes(self, *tensors: Tensor) -> bool:
        fits = all(t.dtype == torch.float32 for t in tensors)
        return bool(self.launch) and fits and math.prod(tensors[0].shape[2:]) <= _MOST_SITES

    def _run(self, name: str, planes: Tensor, *args: Any) -> None:
        assert self.launch
        self.launch(name, *args, len(planes), math.prod(planes.shape[2:]))

    def warp(self, x: Tensor, flow: Tensor, unit: Unit) -> Tensor:
        if not self._takes(x, flow):
            return NotImplemented
        image = _new(x, len(flow), *x.shape[1:])
        self._run("warp", flow, *_source(x, unit), flow.contiguous(), image)
        return image

    def warp_gradient(self, x: Tensor, flow: Tensor, grad: Tensor, unit: Unit) -> Tensor:
        if not self._takes(x, flow, grad):
            return NotImplemented
        out = _new(x, *flow.shape)
        inputs = *_source(x, unit), flow.contiguous(), grad.contiguous()
        self._run("warp_gradient", flow, *inputs, out)
        return out

    def _step(
        self, name: str, x: Tensor, flow: Tensor, grad: Tensor, unit: Unit, *numbers: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        out = _new(x, *flow.shape), _new(x, *grad.shape), x.new_zeros(len(flow))
        inputs = *_source(x, unit), flow.contiguous(), grad.contiguous(), *numbers
        self._run(name, flow, *inputs, *out)
        return out

    def flow_step(
        self, x: Tensor, flow: Tensor, grad: Tensor, moments: Tensor, unit: Unit, update: Update
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if not self._takes(x, flow, grad, moments):
            return NotImplemented
        numbers, moments = _update(moments, update)
        return *self._step("flow_step", x, flow, grad, unit, *numbers), moments

    def corner_step(
        self, x: Tensor, flow: Tensor, grad: Tensor, unit: Unit, update: Update
    ) -> tuple[Tensor, Tensor, Tensor]:
        if not self._takes(x, flow, grad):
            return NotImplemented
        return self._step("corner_step", x, flow, grad, unit, float(update.size), float(update.eps))

    def lattice_step(
        self, offsets: Tensor, slope: Tensor, moments: Tensor, update: Update
    ) -> tuple[Tensor, Tensor]:
        if not self._takes(offsets, slope, moments):
            return NotImplemented
        (numbers, moments), out = _update(moments, update), _new(offsets, *offsets.shape)
        self._run("lattice_step", out, offsets.contiguous(), slope.contiguous(), *numbers, out)
        return out, moments

    def transport(
        self, wish: Tensor, mass: Tensor, price: Tensor, keep: bool
    ) -> tuple[Tensor, Tensor]:
        if not self._takes(wish, mass, price):
            return NotImplemented
        plan, cost = _new(wish, len(wish) * keep, *wish.shape[1:]), _new(wish, *mass.shape)
        inputs = (t.contiguous() for t in (wish, mass, price))
        self._run("transport", wish, *inputs, *wish.shape[2:], plan if keep else None, cost)
        return plan, cost
