"""Races contenders against each other in one interleaved run, and stores what each reached."""

import ctypes
import gc
import importlib.metadata
import re
import statistics
import time
from pathlib import Path

import pytest
import torch
import torch._dynamo
from torch.nn import functional as F

import fastrobust as fr
from tests.check_data import FOLDER, load_check_data

GPU = torch.cuda.is_available()


def pytest_benchmark_update_machine_info(config, machine_info):
    cpu = machine_info["cpu"]
    machine_info.clear()
    machine_info["cpu"] = f"{cpu.get('brand_raw')} (family {cpu.get('family')})"
    machine_info["vectors"] = torch.backends.cpu.get_cpu_capability()
    machine_info["images"] = "real" if FOLDER.exists() else "noise"
    machine_info["threads"] = torch.get_num_threads()
    machine_info["gpu"] = torch.cuda.get_device_name() if GPU else None
    machine_info |= {name: importlib.metadata.version(name) for name in ("torch", "triton")}


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if GPU else "cpu")


@pytest.fixture(scope="session")
def check_data():
    return load_check_data()


@pytest.fixture(scope="session")
def cifar(device):
    """Real images where they are at hand. Noise times the same, but says nothing of strength."""
    real = FOLDER.exists()
    noise = torch.rand(10_000, 3, 32, 32), torch.randint(10, (10_000,))
    return [
        t[:10_000].to(device)
        for t in (load_check_data()[0].load("cifar10", "test") if real else noise)
    ]


@pytest.fixture(scope="session")
def case(cifar, device):
    """A briefly trained network, so that the losses mean something, and a batch it has not seen."""
    torch.manual_seed(0)
    (x, y), model, size = (
        cifar,
        fr.models.resnet18().to(device),
        256 if device.type == "cuda" else 128,
    )
    clean = lambda model, x, y: F.cross_entropy(model(x), y)  # noqa: E731
    fr.train(model, (x[-2048:], y[-2048:]), clean, epochs=2, batch_size=64, lr=0.02, verbose=False)
    return model, x[:size], y[:size]


@pytest.fixture(autouse=True)
def baselines_at_their_best(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.manual_seed(0)
    with torch._dynamo.config.patch(recompile_limit=256):
        yield


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _timed(function, calls=1):
    """Seconds per call, the extra megabytes at the peak, and the last result."""
    gc.collect()
    if GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() / 2**20
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of the resident set.
        before = _megabytes("VmRSS")
    began = time.perf_counter()
    for _ in range(calls):
        result = function()
    if GPU:
        torch.cuda.synchronize()
    seconds = (time.perf_counter() - began) / calls
    peak = torch.cuda.max_memory_allocated() / 2**20 if GPU else _megabytes("VmHWM")
    return seconds, peak - before, result


@pytest.fixture
def race(benchmark):
    """Time named functions in turn, round after round. `strength` scores a function's result."""

    def run(contenders, strength=lambda result: {}, rounds=5 if GPU else 2, calls=3 if GPU else 1):
        rows = {}
        for name, function in contenders.items():
            if not GPU:
                ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would hide the next peak.
            first, peak, result = _timed(function)
            if GPU:  # The second call records a CUDA graph.
                result = function()
            rows[name] = {"first_call": first, "peak_mb": peak, "runs": [], **strength(result)}

        def one_round():
            for name, function in contenders.items():
                rows[name]["runs"].append(_timed(function, calls)[0])

        benchmark.pedantic(one_round, rounds=rounds)
        for row in rows.values():
            row["seconds"] = statistics.median(row["runs"])
        benchmark.extra_info.update(rows)

    return run
