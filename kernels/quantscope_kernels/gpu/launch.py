"""The Triton back end: tile shapes and launches.

Nothing here calls `torch.cuda`, so the same code runs on a GPU, in Triton's interpreter and on an emulator.
"""

import contextlib
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from quantscope_kernels.errors import QuantscopeError
from quantscope_kernels.gpu.kernels import dequantize_kernel, fake_quantize_kernel, linear_kernel
from quantscope_kernels.layout import BLOCK, Packed, Rounding

INTERPRETED = not isinstance(linear_kernel, triton.JITFunction)
BLOCKS_PER_PROGRAM = 128
OPTIONS = {"enable_fp_fusion": False}  # Triton's default differs between releases


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int


def describe() -> str:
    return "Triton, interpreted" if INTERPRETED else f"Triton, {_target().arch}"


def choose_tile(rows: int, dtype: torch.dtype) -> Tile:
    """Shapes that fit 64 KiB of shared memory with no register spills. They have not been timed on a GPU."""
    if dtype is torch.float32:
        return Tile(16 if rows <= 16 else 32, 64, 64, 4)
    if rows <= 16:
        return Tile(16, 32, 256, 2)  # narrow, since with few rows only n spreads the work over the GPU
    return Tile(64, 64, 128, 4) if rows <= 64 else Tile(128, 128, 64, 8)


def linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    codes, scales = weight.codes, weight.scales
    n, blocks = scales.shape
    m = x.numel() // x.shape[-1]
    y = x.new_empty((*x.shape[:-1], n))
    tile = choose_tile(m, x.dtype)
    programs = triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n)
    arguments = (x, codes, scales, bias, y, m, n, blocks, tile.m, tile.n, tile.k, INTERPRETED)
    _launch(linear_kernel, programs, *arguments, num_warps=tile.warps, num_stages=2)
    return y


def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
    codes, scales = weight.codes, weight.scales
    out = codes.new_empty((codes.shape[0], 2 * codes.shape[1]), dtype=dtype)
    blocks = scales.numel()
    _launch(dequantize_kernel, triton.cdiv(blocks, BLOCKS_PER_PROGRAM), codes, scales, out, blocks, BLOCKS_PER_PROGRAM)
    return out


def fake_quantize(x: Tensor, rounding: Rounding, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    out, carry = torch.empty_like(x), rounding.carry
    blocks = x.numel() // BLOCK
    _launch(fake_quantize_kernel, triton.cdiv(blocks, BLOCKS_PER_PROGRAM), x, out, blocks, carry, BLOCKS_PER_PROGRAM)
    return out


def _launch(kernel: Any, programs: int, first: Tensor, *arguments: object, **options: int) -> None:
    if first.is_cpu and not INTERPRETED:
        _target()
    # Triton launches on the current device, which need not be the one that holds the tensors.
    with contextlib.nullcontext() if first.is_cpu else torch.get_device_module(first.device).device(first.device):
        kernel[(programs,)](first, *arguments, **OPTIONS, **options)


def _target() -> Any:
    try:
        return triton.runtime.driver.active.get_current_target()
    except RuntimeError as error:
        raise QuantscopeError(
            "Triton found no GPU. To run its kernels on the CPU, set TRITON_INTERPRET=1 before Python starts."
        ) from error
