"""Small float formats as data. Bits, high to low: sign, exponent, mantissa."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quantscope_kernels.rounding import round_elements


@dataclass(frozen=True)
class Element:
    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    largest: float

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def emin(self) -> int:
        return 1 - self.bias

    @property
    def emax(self) -> int:
        return math.frexp(self.largest)[1] - 1


E2M1 = Element("e2m1", exponent_bits=2, mantissa_bits=1, bias=1, largest=6.0)


def code_values(element: Element) -> Tensor:
    """The value of every code, in float32."""
    steps = 1 << element.mantissa_bits
    magnitudes = [
        math.ldexp((exponent > 0) + mantissa / steps, max(exponent, 1) - element.bias)
        for exponent in range(1 << element.exponent_bits)
        for mantissa in range(steps)
    ]
    return torch.tensor([*magnitudes, *(-magnitude for magnitude in magnitudes)], dtype=torch.float32)


def encode(element: Element, x: Tensor) -> Tensor:
    """The nearest code to each finite float32 value: saturating, ties to even, and +0 for anything that is zero."""
    rounded = round_elements(x, element.mantissa_bits, element.emin, element.largest)
    sign = (rounded < 0).to(torch.uint8) << (element.bits - 1)
    magnitude, kept = rounded.abs_(), element.mantissa_bits
    normal = (magnitude.view(torch.int32) >> (23 - kept)) - ((127 - element.bias) << kept)  # float32's bits, rebiased
    subnormal = (magnitude * 2.0 ** (kept - element.emin)).to(torch.int32)  # a count of the smallest step
    return torch.where(magnitude < 2.0**element.emin, subnormal, normal).to(torch.uint8) | sign


def pack(codes: Tensor) -> Tensor:
    """4-bit codes [..., K] to bytes [..., K/2], low nibble first."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)
