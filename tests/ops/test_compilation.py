import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # For 80, the least in its family: sm_86 and sm_89.


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_kernels.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, script, str(architecture)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = [json.loads(line) for line in done.stdout.splitlines()]
    names = {"start", "step", "topk", "pair", "odds", "plane", "pointwise", "pool", "unpool"}
    products = {"gathered", "stacked"} if architecture >= 90 else {"gathered"}
    assert {b["kernel"] for b in built} == {f"{name}_kernel" for name in names | products}
    for facts in built:
        assert facts["cubin"] > 0
        assert facts["shared"] <= SHARED_MEMORY[architecture], facts
        assert facts["wide"] or facts.get("BLOCK") == 128 or "odds" in facts["kernel"], facts
        assert facts["spilled"] == 0, facts
        assert facts["tensor_cores"] == (facts["kernel"].removesuffix("_kernel") in products), facts
