"""Number conversions for use inside kernels.

Rounding is done with integer operations and float32 additions, which behave alike on every GPU and in Triton's
interpreter. The interpreter's own bfloat16 casts truncate.
"""

import triton
import triton.language as tl


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """bfloat16, float16 or float32 to float32."""
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """float32 to DTYPE, with ties to even. EXACT promises that bfloat16 holds every value, and skips its rounding."""
    if tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        if not EXACT:
            bits = tl.where(x != x, 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
        narrowed = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = x.to(DTYPE)
    return narrowed


@triton.jit
def decode_e8m0(byte: tl.tensor) -> tl.tensor:
    """Byte 0 is the subnormal 2^-127, and 255 is NaN."""
    byte = byte.to(tl.int32)
    return tl.where(byte == 255, 0x7FC00000, tl.maximum(byte << 23, 1 << 22)).to(tl.float32, bitcast=True)


@triton.jit
def decode_mxfp4(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Codes [R, 16 B] and scales [R, B] to float32 [R, 32 B].

    With its exponent and mantissa bits moved to float16's, an e2m1 code reads as 2^-14 times its value. That holds
    for the subnormal code too.
    """
    ROWS: tl.constexpr = scales.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    byte = codes.to(tl.uint16)
    low = ((byte & 0x08) << 12) | ((byte & 0x07) << 9)
    high = ((byte & 0x80) << 8) | ((byte & 0x70) << 5)
    elements = tl.interleave(low, high).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    return (elements.reshape(ROWS, BLOCKS, 32) * decode_e8m0(scales)[:, :, None]).reshape(ROWS, BLOCKS * 32)
