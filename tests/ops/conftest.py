from types import SimpleNamespace

import pytest
import torch

from fastrobust.ops import cpu

BUILDS = {build.name: build for build in cpu.extension.available()}
ON_GPU = [pytest.mark.gpu] if torch.cuda.is_available() else []


def _use(name, monkeypatch):
    monkeypatch.setattr(cpu, "isa", BUILDS[name])
    return SimpleNamespace(module=cpu, device="cpu", triton=False)


@pytest.fixture(params=BUILDS)
def cpp(request, monkeypatch):
    """Each C++ build that this CPU runs."""
    return _use(request.param, monkeypatch)


@pytest.fixture(params=[*BUILDS, pytest.param("triton", marks=ON_GPU)])
def kernels(request, monkeypatch):
    """Those, and Triton: on a GPU if there is one, else interpreted."""
    if request.param in BUILDS:
        return _use(request.param, monkeypatch)
    pytest.importorskip("triton")
    from fastrobust.kernels import launchers as kernels

    return SimpleNamespace(module=kernels, device="cuda" if ON_GPU else "cpu", triton=True)
