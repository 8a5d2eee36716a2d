"""The MX rounding rules in plain torch, for any small float format. The C++ and Triton kernels are held to these."""

import torch
from torch import Tensor

NAN_SCALE = 255
_EXPONENT = 0x7F800000


def scale_bytes(blocks: Tensor, carry: int, emax: int) -> Tensor:
    """The e8m0 scale of each float32 block along the last axis. A block with NaN or infinity gets `NAN_SCALE`.

    A scale rule is one integer. `carry` is added to the bits of the block's largest magnitude, and the scale goes
    up a step where that overflows the mantissa into the exponent. This is exact, which log2 is not.
    """
    amax = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(dim=-1)  # as integers, NaN is the largest
    exponent = (amax.clamp(max=_EXPONENT) + carry) >> 23
    return (exponent - emax).clamp(min=0).masked_fill(amax >= _EXPONENT, NAN_SCALE).to(torch.uint8)


def scale_values(scales: Tensor) -> Tensor:
    """e8m0 bytes as float32. Byte 0 is the subnormal 2^-127."""
    bits = (scales.to(torch.int32) << 23).clamp(min=1 << 22)
    return bits.view(torch.float32).masked_fill(scales == NAN_SCALE, torch.nan)


def round_elements(x: Tensor, mantissa_bits: int, emin: int, largest: float) -> Tensor:
    """Saturate float32 values, then round them to the format's grid with ties to even. Zero comes out as +0.

    Adding a power of two so large that its last bit is the grid's step makes the float32 addition do the rounding.
    """
    magnitude = x.abs().clamp_(max=largest)
    binade = (magnitude.view(torch.int32) & _EXPONENT).clamp_(min=(emin + 127) << 23).view(torch.float32)
    shifter = binade.mul_(2.0 ** (23 - mantissa_bits))
    return magnitude.add_(shifter).sub_(shifter).copysign_(x).add_(0.0)
