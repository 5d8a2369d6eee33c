"""The fused step against its PyTorch twin, which sorts for l1."""

from functools import partial

import pytest
import torch

import fastrobust as fr


@pytest.mark.parametrize(
    "threat", [fr.Linf(8 / 255), fr.L2(0.5), fr.L1(12)], ids=lambda t: type(t).__name__
)
@pytest.mark.parametrize("shape", [(384, 3072), (32, 150528)], ids=lambda s: f"{s[0]}x{s[1]}")
def test_step(race, device, threat, shape):
    x, grad = torch.rand(shape, device=device), torch.randn(shape, device=device)
    z = fr.ops.project(x + grad, x, threat)

    def step(backend):
        with fr.use_backend(backend):
            return fr.ops.step(z, x, grad, threat, threat.eps / 4, k=60)

    contenders = {
        "fastrobust fp32": partial(step, "fast"),
        "reference fp32": partial(step, "reference"),
    }
    race(contenders, rounds=5, calls=5)
