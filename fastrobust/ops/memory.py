"""Reuses large CPU buffers within a search or a training pass.

The C allocator hands big blocks back to the system, so each step would otherwise pay a page
fault for every 4 kB of its activations.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

_SMALL = 1 << 15  # Values. The allocator recycles blocks below this size itself.


class Pool:
    """Idle blocks. It lives as long as any tensor that it has handed out.

    Args:
        waste: How many times too large a block may be for the tensor that gets it.
        limit: How many idle blocks to keep, if not all.
    """

    def __init__(self, waste: int = 4, limit: int | None = None) -> None:
        self._waste, self._limit = waste, limit
        self._idle: dict[int, np.ndarray] = {}  # By id, the longest idle first.

    def _give_back(self, block: np.ndarray) -> None:
        self._idle[id(block)] = block
        if self._limit and len(idle := list(self._idle)) > self._limit:
            self._idle.pop(idle[0], None)

    def _reuse(self, size: int) -> np.ndarray | None:
        """The closest fit and, among equals, the latest, which may still be in cache."""
        # The collector may give a block back, and so drop another, between any two lines.
        fits = [b for b in list(self._idle.values()) if size <= len(b) <= self._waste * size]
        return self._idle.pop(id(min(reversed(fits), key=len)), None) if fits else None

    def take(self, count: int, kind: type) -> np.ndarray:
        # Sizes are rounded up by at most an eighth, so that chunks of nearly equal length match.
        size = (count + -count % (1 << count.bit_length() - 4)) * np.dtype(kind).itemsize
        block = self._reuse(size)
        if block is None:
            block = np.empty(size + 64, np.uint8)  # NumPy asks for huge pages; PyTorch does not.
            block = block[-block.ctypes.data % 64 :][:size]
        # Through a memoryview, so that arrays made from this one keep it alive, and not its base.
        values: np.ndarray = np.frombuffer(block.data, kind, count)
        weakref.finalize(values, self._give_back, block)
        return values

    def clear(self) -> None:
        self._idle.clear()


_pool: ContextVar[Pool | None] = ContextVar("pool", default=None)


current = _pool.get


@contextmanager
def drawing_on(pool: Pool | None) -> Iterator[None]:
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)


@contextmanager
def recycling() -> Iterator[None]:
    """Inside this block, the memory of a freed `empty` tensor serves the next one that fits."""
    with drawing_on(pool := Pool()):
        try:
            yield
        finally:
            pool.clear()


def empty(
    *shape: int,
    dtype: torch.dtype = torch.float32,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """An uninitialised tensor on the CPU, of float32 or bfloat16, aligned to a cache line."""
    pool, count = _pool.get(), math.prod(shape)
    if pool is None or count < _SMALL:
        return torch.empty(shape, dtype=dtype, device="cpu", memory_format=memory_format)
    half = dtype != torch.float32
    values = pool.take(count, np.int16 if half else np.float32)
    # Shaped by NumPy, it is no view, and autograd may add another gradient to it in place.
    if memory_format == torch.channels_last:
        values = values.reshape(shape[0], *shape[2:], shape[1]).transpose(0, 3, 1, 2)
    else:
        values = values.reshape(shape)
    return torch.from_numpy(values).view(dtype) if half else torch.from_numpy(values)
