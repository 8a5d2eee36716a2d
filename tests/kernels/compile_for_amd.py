"""Compile what the launchers would launch on an AMD target, and print facts about each kernel as JSON.

It runs apart from the other tests, because Triton's interpreter must be off.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from quantscope_kernels import ops, use_backend
from quantscope_kernels.gpu import launch
from support import mxfp4, mxfp4_rounding

target = sys.argv[1]
facts = []


def compile_only(kernel, programs, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=(programs,), **launch.OPTIONS, **options)
    assembly = compiled.asm["amdgcn"]
    counts = re.findall(r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size):\s*(\d+)", assembly)
    facts.append(
        {
            "kernel": compiled.name,
            "dtype": str(dtype),
            "shared": compiled.metadata.shared,
            "spills": [int(count) for count in counts],
            "matrix": sorted(set(re.findall(r"v_mfma\w+", assembly))),
            "wide_loads": "load_dwordx4" in assembly,
        }
    )


launch._launch = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("hip", target, 64),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
codes, scales = torch.empty(14336, 2048, dtype=torch.uint8), torch.empty(14336, 128, dtype=torch.uint8)
with use_backend("triton"):
    for dtype in ops.DTYPES:
        for rows in (1, 64, 1024):
            bias = torch.empty(14336, dtype=dtype) if rows == 64 else None
            ops.linear(torch.empty(rows, 4096, dtype=dtype), mxfp4(codes, scales), bias)
        ops.dequantize(mxfp4(codes, scales), dtype)
        ops.fake_quantize(torch.empty(64, 4096, dtype=dtype), mxfp4_rounding())
print(json.dumps(facts))
