"""What a measurement was made on."""

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path

import torch

from quantscope.version import __version__
from quantscope_kernels.backends import backend_for


def describe_machine() -> dict[str, str]:
    transformers = metadata.version("transformers")
    return {
        "Processor": f"{processor()}, {os.cpu_count()} logical cores, {torch.get_num_threads()} threads used",
        "MXFP4 kernels": backend_for(torch.empty(0)).describe(),
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Versions": f"quantscope {__version__}, torch {torch.__version__}, transformers {transformers}",
    }


def processor() -> str:
    """Its name. A virtual machine often hides the model, and then the family tells the generation."""
    with contextlib.suppress(OSError, KeyError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in lines}
        name = fields["model name"]
        return name if any(map(str.isdigit, name)) else f"{name} (family {fields['cpu family']})"
    return platform.processor() or platform.machine()


def emulates_bfloat16() -> bool:
    """Whether torch multiplies bfloat16 in software here, as it does on x86 before AVX-512 BF16."""
    with contextlib.suppress(OSError):
        return platform.machine() == "x86_64" and "avx512_bf16" not in Path("/proc/cpuinfo").read_text()
    return False


def installed_memory() -> int | None:
    """In bytes, where the system says."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None
