"""The C++ back end. It passes raw addresses, so it must only be reached through the checks in `ops`."""

import torch
from torch import Tensor, get_num_threads

from quantscope_kernels.cpu import fallback, loader
from quantscope_kernels.layout import BLOCK, Packed, Rounding

instruction_set, module = loader.load_fastest()

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as in src/numbers.h
# From this many bfloat16 rows, Intel's matrix units, which torch drives, outrun any vector code.
matrix_unit_rows = 32 if loader.features() & loader.AMX_BF16 else float("inf")


def describe() -> str:
    return f"C++, {loader.INSTRUCTION_SETS[instruction_set][0]}"


def linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    codes, scales = weight.codes, weight.scales
    *leading, k = x.shape
    m, n = x.numel() // k, codes.shape[0]
    if m >= matrix_unit_rows and x.dtype is torch.bfloat16:
        return fallback.linear_by_tiles(
            x, weight, bias, lambda rows: dequantize(weight.map(lambda t: t[rows]), x.dtype), 1 << 21
        )
    y = x.new_empty((*leading, n))
    addresses = x.data_ptr(), codes.data_ptr(), scales.data_ptr(), 0 if bias is None else bias.data_ptr(), y.data_ptr()
    arguments = (*addresses, m, n, k, _DTYPES[x.dtype], get_num_threads())
    if needed := module.linear(*arguments, 0, 0):
        workspace = codes.new_empty(needed)
        module.linear(*arguments, workspace.data_ptr(), needed)
    return y


def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
    codes, scales = weight.codes, weight.scales
    out = codes.new_empty((codes.shape[0], 2 * codes.shape[1]), dtype=dtype)
    addresses = codes.data_ptr(), scales.data_ptr(), out.data_ptr()
    module.dequantize(*addresses, scales.numel(), _DTYPES[dtype], get_num_threads())
    return out


def fake_quantize(x: Tensor, rounding: Rounding, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    out, carry = torch.empty_like(x), rounding.carry
    module.fake_quantize(x.data_ptr(), out.data_ptr(), x.numel() // BLOCK, _DTYPES[x.dtype], carry, get_num_threads())
    return out
