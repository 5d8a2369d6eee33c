"""What is built, which backend runs, and whether it gives right answers here."""

import importlib.util
import platform
import warnings
from typing import Any

import torch
from torch import nn

import fastrobust as fr
from fastrobust.engine import state
from fastrobust.evaluation.protocol import version
from fastrobust.ops.backend import fast_module


def _built() -> dict[str, str]:
    cpu: Any = fast_module(torch.device("cpu"))
    cuda = cpu is not None and hasattr(cpu.extension, "cuda_sites")
    return {
        "C++ kernels": cpu.isa.name if cpu else "not built: install again with a C++ compiler",
        "CUDA kernels": "built" if cuda else "not built: install again with nvcc on the path",
        "Triton": version("triton") if importlib.util.find_spec("triton") else "not installed",
    }


def _reaches_the_optimum(device: torch.device) -> bool:
    layer, x = nn.Linear(48, 2).to(device), torch.full((4, 3, 4, 4), 0.5, device=device)
    z = fr.pgd(nn.Sequential(nn.Flatten(), layer), x, [0] * 4, fr.Linf(0.1), steps=10, keep="last")
    best = 0.1 * (layer.weight[1] - layer.weight[0]).sign().view(3, 4, 4)
    return torch.allclose(z, x + best, atol=1e-6)


def _agrees(device: torch.device, threat: fr.Threat) -> bool:
    """With plain PyTorch, after three calls, of which a GPU replays the last as a graph."""
    model, x = (
        fr.models.ResNet((1, 1), width=16).to(device).eval(),
        torch.rand(8, 3, 16, 16).to(device),
    )
    y, attack = model(x).argmax(1), fr.PGD(threat, steps=3, keep="last", random_start=True)

    def gain(backend: str) -> float:
        with fr.use_backend(backend):
            z = [attack(model, x, y, seed=0) for _ in range(3)][-1]
        with torch.no_grad(), state.exact(device):
            return float(
                nn.functional.cross_entropy(model(z), y) - nn.functional.cross_entropy(model(x), y)
            )

    want = gain("reference")
    return want > 0 and abs(gain("fast" if fast_module(device) else "auto") - want) < 0.2 * want


def _checks(device: torch.device) -> dict[str, str]:
    checks = {
        "optimum of a linear model": lambda: _reaches_the_optimum(device),
        "l2 on a ResNet": lambda: _agrees(device, fr.L2(1)),
        "StAdv on a ResNet": lambda: _agrees(device, fr.StAdv(0.1, tau=0)),
    }
    results = {}
    for name, check in checks.items():
        try:
            with (
                state.seeded(0, device),
                state.autocast(state.resolve_precision("auto", device), device),
            ):
                results[f"{device}: {name}"] = "ok" if check() else "wrong result"
        except Exception as error:  # Whatever it is, it is the finding.
            results[f"{device}: {name}"] = f"failed: {error}"
    return results


def examine() -> tuple[dict[str, str], bool]:
    """The findings, and whether every check passed."""
    gpu = torch.cuda.is_available()
    devices = [torch.device("cpu"), *[torch.device("cuda", 0)] * gpu]
    with warnings.catch_warnings(action="ignore"):  # A fallback is among the findings.
        found = {name: version(name) for name in ("fastrobust", "torch")}
        found |= {"Python": platform.python_version(), "threads": str(torch.get_num_threads())}
        found |= {"GPU": torch.cuda.get_device_name() if gpu else "none"} | _built()
        found |= {f"{d}: backend": "fast" if fast_module(d) else "plain PyTorch" for d in devices}
        checks = {name: result for device in devices for name, result in _checks(device).items()}
    return found | checks, set(checks.values()) == {"ok"}
