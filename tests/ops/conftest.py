from types import SimpleNamespace

import pytest
import torch

from fastrobust.ops import cpu

BUILDS = {build.name: build for build in cpu.extension.available()}
ON_GPU = [pytest.mark.gpu] if torch.cuda.is_available() else []


@pytest.fixture(params=[*BUILDS, pytest.param("triton", marks=ON_GPU)])
def kernels(request, monkeypatch):
    """Each C++ build that this CPU runs, and Triton: on a GPU if there is one, else interpreted."""
    if request.param in BUILDS:
        monkeypatch.setattr(cpu, "isa", BUILDS[request.param])
        return SimpleNamespace(module=cpu, device="cpu", triton=False)
    pytest.importorskip("triton")
    from fastrobust.kernels import launchers as kernels

    return SimpleNamespace(module=kernels, device="cuda" if ON_GPU else "cpu", triton=True)
