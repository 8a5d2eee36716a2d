"""The three MXFP4 kernels. All tensors are contiguous, as `quantscope_kernels.layout` describes them.

A tile's first element is found in 64 bits and offsets within it in 32, so tensors may pass 2^31 elements.
Masked scales load as 0, not as whatever lies past the end: byte 255 is NaN, and NaN times zero is NaN.
"""

import triton
import triton.language as tl

from quantscope_kernels.gpu.numbers import decode_e8m0, decode_mxfp4, narrow, widen


@triton.jit
def linear_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    M: int,
    N: int,
    K_BLOCKS: int,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """y[m, n] = sum over k of x[m, k] * element(codes[n, k]) * scale[n, k // 32], plus bias[n].

    Each program owns one tile of y and walks all of k, so the result is the same on every run. Neighbouring programs
    share their weights. WIDEN multiplies in float32, for the interpreter, whose bfloat16 `tl.dot` is wrong.
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    tiles_m = tl.cdiv(M, TILE_M)
    first_m, first_n = tl.program_id(0) % tiles_m * TILE_M, tl.program_id(0) // tiles_m * TILE_N
    offs_m, offs_n = tl.arange(0, TILE_M), tl.arange(0, TILE_N)
    in_m, in_n = offs_m < M - first_m, offs_n < N - first_n
    offs_k, offs_byte, offs_block = tl.arange(0, TILE_K), tl.arange(0, TILE_K // 2), tl.arange(0, TILE_K // 32)

    x_ptr += first_m.to(tl.int64) * K_BLOCKS * 32
    codes_ptr += first_n.to(tl.int64) * K_BLOCKS * 16
    scales_ptr += first_n.to(tl.int64) * K_BLOCKS
    x_ptrs = x_ptr + (offs_m[:, None] * (K_BLOCKS * 32) + offs_k[None, :])
    codes_ptrs = codes_ptr + (offs_n[:, None] * (K_BLOCKS * 16) + offs_byte[None, :])
    scales_ptrs = scales_ptr + (offs_n[:, None] * K_BLOCKS + offs_block[None, :])

    acc = tl.zeros((TILE_M, TILE_N), tl.float32)
    for block in range(0, K_BLOCKS, TILE_K // 32):
        left = K_BLOCKS - block
        x = tl.load(x_ptrs + block * 32, mask=in_m[:, None] & (offs_k < left * 32)[None, :], other=0.0)
        codes = tl.load(codes_ptrs + block * 16, mask=in_n[:, None] & (offs_byte < left * 16)[None, :], other=0)
        scales = tl.load(scales_ptrs + block, mask=in_n[:, None] & (offs_block < left)[None, :], other=0)
        w = narrow(decode_mxfp4(codes, scales), DTYPE, True)
        if WIDEN:
            x, w = widen(x), widen(w)
        acc = tl.dot(x, tl.trans(w), acc, input_precision="ieee")  # float32 would otherwise drop to xf32 or tf32

    if bias_ptr is not None:
        acc += widen(tl.load(bias_ptr + first_n + offs_n, mask=in_n, other=0.0))[None, :]
    y_ptr += first_m.to(tl.int64) * N + first_n
    y_ptrs = y_ptr + (offs_m[:, None] * N + offs_n[None, :])
    tl.store(y_ptrs, narrow(acc, DTYPE, False), mask=in_m[:, None] & in_n[None, :])


@triton.jit
def dequantize_kernel(
    codes_ptr: tl.tensor, scales_ptr: tl.tensor, out_ptr: tl.tensor, BLOCKS: int, TILE: tl.constexpr
) -> None:
    """Rows do not matter here: the weight is a flat run of blocks, TILE to a program."""
    first = tl.program_id(0).to(tl.int64) * TILE
    offs = tl.arange(0, TILE)[:, None]
    inside = first + offs < BLOCKS
    codes = tl.load(codes_ptr + first * 16 + (offs * 16 + tl.arange(0, 16)[None, :]), mask=inside, other=0)
    scales = tl.load(scales_ptr + first + offs, mask=inside, other=0)
    values = narrow(decode_mxfp4(codes, scales), out_ptr.dtype.element_ty, True)
    tl.store(out_ptr + first * 32 + (offs * 32 + tl.arange(0, 32)[None, :]), values, mask=inside)


@triton.jit
def fake_quantize_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, BLOCKS: int, CARRY: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Round to MXFP4 and back. `quantscope_kernels.rounding` explains CARRY and the rounding."""
    first = tl.program_id(0).to(tl.int64) * TILE
    offs_block = tl.arange(0, TILE)[:, None]
    offs = offs_block * 32 + tl.arange(0, 32)[None, :]
    inside = first + offs_block < BLOCKS
    x = widen(tl.load(x_ptr + first * 32 + offs, mask=inside, other=0.0))

    # Without their sign, the bits compare as magnitudes do. NaN counts as infinity.
    amax = tl.max(x.to(tl.uint32, bitcast=True) << 1, axis=1, keep_dims=True) >> 1
    amax = tl.minimum(amax.to(tl.int32), 0x7F800000)
    byte = tl.maximum(((amax + CARRY) >> 23) - 2, 0)
    scale = decode_e8m0(tl.where(amax == 0x7F800000, 255, byte))

    scaled = x * decode_e8m0(254 - byte)
    clamped = tl.minimum(tl.abs(scaled), 6.0)
    binade = tl.maximum(clamped.to(tl.int32, bitcast=True) & 0x7F800000, 0x3F800000)
    shifter = (binade + (22 << 23)).to(tl.float32, bitcast=True)
    rounded = (clamped + shifter) - shifter
    element = tl.where(scaled < 0, 0.0 - rounded, rounded)  # a subtraction, so that zero stays +0
    tl.store(out_ptr + first * 32 + offs, narrow(element * scale, out_ptr.dtype.element_ty, True), mask=inside)
