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

from fastrobust.engine.state import has_amx
from tests.check_data import FOLDER, load_check_data

GPU = torch.cuda.is_available()
BUDGET, LEAST = (0.5, 3) if GPU else (5, 1)  # Seconds for the rounds of one race, and the fewest.


def pytest_benchmark_update_machine_info(config, machine_info):
    cpu = machine_info["cpu"]
    machine_info.clear()
    machine_info["cpu"] = f"{cpu.get('brand_raw')} (family {cpu.get('family')})"
    machine_info["vectors"] = torch.backends.cpu.get_cpu_capability()
    machine_info["bf16"] = "AMX" if has_amx() else torch.cpu._is_avx512_bf16_supported()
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


@pytest.fixture(autouse=True)
def baselines_at_their_best(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.manual_seed(0)
    with torch._dynamo.config.patch(recompile_limit=256):
        yield


def _megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _timed(function):
    """The seconds, the extra megabytes at the peak, and the result."""
    if GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() / 2**20
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of the resident set.
        before = _megabytes("VmRSS")
    began = time.perf_counter()
    result = function()
    if GPU:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    peak = torch.cuda.max_memory_allocated() / 2**20 if GPU else _megabytes("VmHWM")
    return seconds, peak - before, result


def _afresh(function):
    if not GPU:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would hide the peak.
    return _timed(function)


@pytest.fixture
def race(benchmark):
    """Time named functions in turn, round after round, and take each one's median.

    `strength` scores a function's result. Those named in `once` are slow and compile nothing, so a
    first call of over five seconds stands as their time. On a GPU the second call, which records
    a CUDA graph, is a warm-up too, unless it takes so long that recording does not matter.
    """

    def run(contenders, strength=lambda result: {}, once=()):
        rows, due = {}, {}
        for name, function in contenders.items():
            first, peak, result = _afresh(function)
            rows[name] = {"first_call": first, "peak_mb": peak, "runs": [], **strength(result)}
            if name in once and first > 5:
                rows[name]["runs"].append(first)
            elif GPU and (second := _timed(function)[0]) > 3:
                rows[name]["runs"].append(second)
            else:
                due[name] = function

        def rounds():
            began = time.perf_counter()
            for name, function in due.items():
                seconds, rows[name]["peak_mb"], _ = _afresh(function)
                rows[name]["runs"].append(seconds)
            for done in range(1, 31):
                if time.perf_counter() - began > BUDGET and done >= LEAST:
                    break
                for name, function in due.items():
                    if rows[name]["runs"][-1] < 0.05:  # The last contender has emptied the caches.
                        function()
                    rows[name]["runs"].append(_timed(function)[0])

        benchmark.pedantic(rounds, rounds=1)
        for row in rows.values():
            row["rounds"], row["seconds"] = len(row["runs"]), statistics.median(row.pop("runs"))
        benchmark.extra_info.update(rows)
        return rows

    return run
