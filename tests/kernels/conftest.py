import importlib.util
import platform
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from quantscope_kernels import use_backend
from quantscope_kernels.cpu import loader, native
from support import ROOT

NATIVE = ("avx512", "avx2", "portable")


@pytest.fixture(scope="session")
def emulated_avx512(tmp_path_factory):
    """The AVX-512 source built on SIMDe, for processors that lack the instructions."""
    if platform.machine() != "x86_64" or not Path("/usr/include/simde").is_dir():
        pytest.skip("there is neither AVX-512 BF16 nor SIMDe (libsimde-dev) to emulate it")
    library = tmp_path_factory.mktemp("emulated") / "_avx512.so"
    includes = [f"-I{Path(__file__).parent / 'emulated'}", f"-I{sysconfig.get_path('include')}"]
    source = ROOT / "kernels/quantscope_kernels/cpu/src/avx512.cpp"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wno-psabi"]
    subprocess.run(["c++", *flags, *includes, source, "-o", library], check=True)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_avx512", library))
    module.use_threads(loader.openmp_entry())
    return module


def _force_native(name, request, monkeypatch):
    if name in loader.supported():
        module = loader.load(name)
    elif name == "avx512":
        module = request.getfixturevalue("emulated_avx512")
    else:
        pytest.skip(f"this processor lacks {name}")
    monkeypatch.setattr(native, "module", module)
    monkeypatch.setattr(native, "matrix_unit_rows", float("inf"))


@pytest.fixture(params=NATIVE)
def instruction_set(request, monkeypatch):
    _force_native(request.param, request, monkeypatch)
    return request.param


@pytest.fixture(params=[*NATIVE, "torch", "triton"])
def device(request, monkeypatch):
    """Runs the test on each implementation, and gives the device to put tensors on."""
    if request.param in NATIVE:
        _force_native(request.param, request, monkeypatch)
    if request.param == "triton":
        pytest.importorskip("triton")
    with use_backend("native" if request.param in NATIVE else request.param):
        yield "cuda" if request.param == "triton" and torch.cuda.is_available() else "cpu"
