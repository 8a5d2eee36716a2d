import json
from pathlib import Path

import pytest

from support import ROOT, python

MATRIX_TYPE = {"torch.bfloat16": "_bf16", "torch.float16": "_f16", "torch.float32": "_f32"}


@pytest.mark.parametrize(("target", "shared_bytes"), [("gfx942", 64 << 10), ("gfx950", 160 << 10)])
def test_the_launchers_kernels_compile_without_spills_onto_the_matrix_units(target, shared_bytes):
    pytest.importorskip("triton")
    result = python(
        Path(__file__).with_name("compile_for_amd.py"), target, TRITON_INTERPRET=0, PYTHONPATH=ROOT / "tests"
    )
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout)
    assert len(kernels) == 15
    for kernel in kernels:
        assert kernel["spills"] == [0, 0, 0], kernel
        assert kernel["shared"] <= shared_bytes, kernel
        if kernel["kernel"] == "linear_kernel":
            assert kernel["wide_loads"] or kernel["dtype"] == "torch.float32", kernel
            assert kernel["matrix"], kernel
            assert all(name.endswith(MATRIX_TYPE[kernel["dtype"]]) for name in kernel["matrix"]), kernel
