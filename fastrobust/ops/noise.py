"""The counter-based generator behind every random start, the same on every backend.

A value depends only on its row's key and its place in the row, so a sample's noise does not
change with the batch size, the device, or the other samples.
"""

import math

import numpy as np
import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def row_keys(seed: int, samples: Tensor, lane: int, restart: int) -> Tensor:
    """Keys (N, 2) in int32 for the samples at these data set positions, by SplitMix64."""
    state = np.zeros(len(samples), np.uint64)
    for part in (seed % 2**64, lane, restart, samples.numpy().astype(np.uint64)):
        state = state + np.asarray(part, np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return torch.from_numpy(state.view(np.int32).reshape(-1, 2))


def _mix(bits: Tensor) -> Tensor:
    """Wellons' lowbias32 hash, on 32-bit words held in int64."""
    bits = bits & _WORD
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D & _WORD
    bits = (bits ^ (bits >> 15)) * 0x846CA68B & _WORD
    return bits ^ (bits >> 16)


def uniform(keys: Tensor, width: int, draw: int = 0, first: int = 0) -> Tensor:
    """Values (N, width) in (0, 1). Each element from `first` on has two draws, 0 and 1."""
    counter = 2 * torch.arange(first, first + width, device=keys.device) + draw
    bits = _mix(_mix(counter + keys[:, :1]) ^ keys[:, 1:])
    return ((bits >> 9).float() + 0.5) * 2.0**-23


def normal(keys: Tensor, width: int, first: int = 0) -> Tensor:
    """Standard Gaussian values, by Box and Muller's method."""
    radius = (-2 * uniform(keys, width, 0, first).log()).sqrt()
    return radius * (math.pi * (uniform(keys, width, 1, first) - 0.5)).sin()


def laplace(keys: Tensor, width: int) -> Tensor:
    return -uniform(keys, width, 0).log() * (uniform(keys, width, 1) - 0.5).sign()


def row_fraction(keys: Tensor) -> Tensor:
    """One value in (0, 1) for each key, apart from the row's own."""
    return (((keys[..., 0] ^ keys[..., 1]) & 0x7FFFFF).float() + 0.5) * 2.0**-23
