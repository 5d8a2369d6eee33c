"""Compiles each kernel as its launcher calls it, with no GPU. Prints a JSON line for each."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastrobust.kernels import launchers as kernels
from fastrobust.ops.layers import Filter

target, launch = GPUTarget("cuda", int(sys.argv[1]), 32), triton.JITFunction.run


def compile_only(kernel, *args, warmup, **options):
    built = launch(kernel, *args, warmup=True, **options)
    ptx = built.asm["ptx"]
    facts = {
        "kernel": kernel.__name__,
        "cubin": len(built.asm["cubin"]),
        "shared": built.metadata.shared,
        "wide": "global.v4" in ptx or "cp.async.cg" in ptx,
        "tensor_cores": "mma" in ptx,
    }
    print(json.dumps(facts | options))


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
for dtype in (torch.float32, torch.bfloat16):
    kernels.pointwise(torch.empty(2, 64, 4, 4, dtype=dtype))
for before, after in [(1, 32), (3, 64), (64, 3), (16, 16), (32, 1), (64, 64), (512, 512)]:
    x = torch.empty(768, before, 8, 8, dtype=torch.bfloat16)
    kernels.conv(x, Filter(torch.empty(after, before, 3, 3), padding=(1, 1)))
