"""Compiles each kernel as its launcher calls it, with no GPU. Prints a JSON line for each."""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastrobust.kernels import launchers as kernels
from fastrobust.ops.layers import Filter, Window

target, launch = GPUTarget("cuda", int(sys.argv[1]), 32), triton.JITFunction.run


def resources(cubin, ptx):
    """A thread's registers, and the bytes that did not fit in them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin), file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        used = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    # The library's sine declares a small array, for huge arguments. That is no spill.
    declared = sum(-(-int(size) // 8) * 8 for size in re.findall(r"__local_depot\d+\[(\d+)", ptx))
    return {"registers": int(used["REG"]), "spilled": max(int(used["STACK"]) - declared, 0)}


def compile_only(kernel, *args, warmup, **options):
    built = launch(kernel, *args, warmup=True, **options)
    ptx = built.asm["ptx"]
    facts = {
        "kernel": kernel.__name__,
        "cubin": len(built.asm["cubin"]),
        "shared": built.metadata.shared,
        "wide": any(op in ptx for op in ("global.v4", "cp.async.cg", "cp.async.bulk")),
        "tensor_cores": "mma" in ptx,
    }
    print(json.dumps(facts | resources(built.asm["cubin"], ptx) | options))


triton.JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
)
for width in (1, 3072, 150528):
    x, number, code = torch.empty(2, width), torch.empty(2), torch.empty(2, dtype=torch.int32)
    kernels.random_start(x, code, number, code)
    kernels.step(x, x, x, code, number, number, code)
    kernels.topk(x, code)
    for norm in range(3):
        kernels.to_plane(x, x, number, norm)
    kernels.pair_ascent(torch.empty(2, 2, width))
for classes in (10, 1000):
    kernels.log_odds_ascent(torch.empty(2, classes), torch.empty(2, dtype=torch.long), 1.0)
for dtype in (torch.float32, torch.bfloat16):
    kernels.pointwise(x := torch.empty(2, 64, 4, 4, dtype=dtype))
    window = Window((3, 3), (2, 2), (1, 1))
    kernels.max_unpool(*kernels.max_pool(x, window), window, (4, 4))
for before, after in [(1, 32), (3, 64), (64, 3), (16, 16), (32, 1), (64, 64), (512, 512)]:
    filter = Filter(torch.empty(after, before, 3, 3), padding=(1, 1))
    kernels.conv(torch.empty(8, before, 8, 8, dtype=torch.bfloat16), filter)
    for dtype in (torch.float32, torch.bfloat16) if target.arch >= 90 and before > 1 else ():
        kernels.conv(torch.empty(768, before, 2, 2, dtype=dtype), filter)
