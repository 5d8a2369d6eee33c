"""Reuses large CPU buffers within a search.

The C allocator hands big blocks back to the system, so each step would otherwise pay a page
fault for every 4 kB of its activations.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

_SMALL = 1 << 15  # Floats. The allocator recycles blocks below this size itself.
_idle: ContextVar[defaultdict[int, list[np.ndarray]] | None] = ContextVar("idle", default=None)


@contextmanager
def recycling() -> Iterator[None]:
    """Inside this block, the memory of a freed `empty` tensor serves the next one of its size."""
    pool: defaultdict[int, list[np.ndarray]] = defaultdict(list)
    token = _idle.set(pool)
    try:
        yield
    finally:
        _idle.reset(token)
        for blocks in pool.values():
            blocks.clear()


def empty(*shape: int) -> Tensor:
    """An uninitialised float32 tensor on the CPU, aligned to a cache line."""
    pool, count = _idle.get(), math.prod(shape)
    if pool is None or count < _SMALL:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    # Sizes are rounded up by at most an eighth, so that chunks of nearly equal length share blocks.
    grain = 1 << (count.bit_length() - 4)
    blocks = pool[-(-count // grain) * grain]
    # NumPy asks the system for huge pages, which PyTorch does not.
    block = blocks.pop() if blocks else np.empty(-(-count // grain) * grain + 16, np.float32)
    first = -block.ctypes.data % 64 // 4
    view = block[first : first + count].reshape(shape)
    weakref.finalize(view, blocks.append, block)
    return torch.from_numpy(view)
