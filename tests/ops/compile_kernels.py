"""Compiles each kernel as its launcher would call it, with no GPU. Prints a JSON line for each."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastrobust import kernels
from fastrobust.ops.layers import Filter

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.int32: "*i32"}


def compile_instead(kernel, *args, grid, warmup, **kwargs):
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    types, constants, aligned = {}, {}, {}
    for number, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        if parameter.is_constexpr:
            types[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        pointer = isinstance(value, torch.Tensor)
        types[parameter.name] = POINTERS[value.dtype] if pointer else "i32"
        if not parameter.do_not_specialize and (pointer or value % 16 == 0):
            aligned[number,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, types, constexprs=constants, attrs=aligned)
    built = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
    ptx = built.asm["ptx"]
    facts = {
        "kernel": kernel.__name__,
        "cubin": len(built.asm["cubin"]),
        "shared": built.metadata.shared,
        "wide": "global.v4" in ptx or "cp.async.cg" in ptx,
        "tensor_cores": "mma" in ptx,
    }
    print(json.dumps(facts | constants))


triton.JITFunction.run = compile_instead
for width in (1, 3072, 150528):
    x, number, code = torch.empty(2, width), torch.empty(2), torch.empty(2, dtype=torch.int32)
    kernels.random_start(x, code, number, code)
    kernels.step(x, x, x, code, number, number, code)
    kernels.topk(x, code)
    kernels.pair_ascent(torch.empty(2, 2, width))
for dtype in (torch.float32, torch.bfloat16):
    kernels.pointwise(torch.empty(2, 64, 4, 4, dtype=dtype))
for batch, before, after in [
    (2, 3, 64),
    (2, 64, 3),
    (2, 16, 32),
    *((768, c, c) for c in (64, 128, 512)),
]:
    x = torch.empty(batch, before, 8, 8, dtype=torch.bfloat16)
    kernels.conv(x, Filter(torch.empty(after, before, 3, 3), padding=(1, 1)))
