"""What a new process pays: the first call's capture, and the command's start-up."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import pytest

import fastrobust as fr
from benchmarks import zoo

FIRST_CALL = """
import json, time, torch, fastrobust as fr
device = "cuda" if torch.cuda.is_available() else "cpu"
model, x, seconds = fr.models.resnet18().to(device), torch.rand(16, 3, 32, 32, device=device), []
for _ in range(3):
    began = time.perf_counter()
    fr.pgd(model, x, [0] * 16, fr.Linf(8 / 255), steps=10).cpu()
    seconds.append(time.perf_counter() - began)
assert fr.explain(model, x).path == "fast"
print(json.dumps(seconds))
"""


@pytest.mark.quick
def test_first_call(benchmark, tmp_path):
    """`pgd` on ResNet-18. On a CPU there is no compiler on the path, and no cache."""
    bare = {} if zoo.DEVICE.type == "cuda" else {"PATH": "", "CXX": "none", "CC": "none"}
    environment = os.environ | bare | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    run = partial(subprocess.check_output, [sys.executable, "-c", FIRST_CALL], env=environment)
    first, *later = json.loads(benchmark.pedantic(run, rounds=1))
    benchmark.extra_info["fastrobust fp32"] = {"seconds": min(later), "extra": first - min(later)}


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_command(race, tmp_path, command):
    """The same work through Python in a warm process, and through the command in a new one."""
    model, x, y, balls = zoo.load("ResNet-18", 32 if command == "train" else 16)
    np.savez(data := tmp_path / "data.npz", x=x.cpu().numpy(), y=y.cpu().numpy())
    fr.models.save(model, weights := tmp_path / "model.safetensors")
    model = fr.models.load("resnet18", weights).to(x.device)
    if command == "train":
        (recipe := tmp_path / "run.toml").write_text('objective = "AT(Linf(8/255))"')
        words = [recipe, "model=resnet18", f"weights={weights}", f"data={data}", "epochs=1"]
        call = partial(fr.train, model, (x, y), fr.AT(balls["linf"]), epochs=1, verbose=False)
    else:
        words = ["--model", "resnet18", "--weights", weights, "--data", data]
        words += ["--threat", "linf=8/255"]
        call = partial(fr.evaluate, model, (x, y), {"linf": balls["linf"]}, seed=0)

    def in_python():
        return call(out=tempfile.mkdtemp(dir=tmp_path))

    def as_command():
        line = [sys.executable, "-m", "fastrobust", command, *words]
        subprocess.run(
            [*line, "--out", tempfile.mkdtemp(dir=tmp_path)], check=True, capture_output=True
        )

    race({"fastrobust in Python": in_python, "command": as_command}, once=["command"])
