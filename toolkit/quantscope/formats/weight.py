"""A quantized matrix or stack of experts, whoever wrote it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from quantscope.errors import QuantscopeError
from quantscope.formats.elements import E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, not_finite
from quantscope.formats.schemes import E4M3, E8M0, FLOAT, Scheme
from quantscope_kernels import layout, ops
from quantscope_kernels.codes import FLOAT_SCALES, NAN_SCALE, decode_scales
from quantscope_kernels.cpu.fallback import column_blocks
from quantscope_kernels.layout import Layout, Packed


class Origin(Protocol):
    """Where a weight can be read again, so that a layer need not keep it."""

    def load(self) -> "QuantizedWeight": ...
    def is_intact(self) -> bool: ...


class QuantizedWeight:
    """An immutable matrix [out, in], or a stack of experts [experts, out, in].

        weight[o, i] = (element(code[o, i]) - zero[block]) * (scale[block] * global_scale)

    Get one from `quantize` or `Checkpoint.weight`. The constructor and the underscored fields belong to this package.
    """

    __slots__ = ("_origin", "_packed", "_scheme")

    def __init__(self, packed: Packed, scheme: Scheme, origin: Origin | None = None) -> None:
        self._packed = packed
        self._scheme = scheme
        self._origin = origin

    @property
    def scheme(self) -> str:
        return self._scheme.name

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._packed.codes.shape[:-1], self._packed.layout.width))

    @property
    def nbytes(self) -> int:
        """Of its codes, scales, zero points and permutation, in memory."""
        return sum(tensor.nbytes for tensor in self._packed.tensors if tensor is not None)

    @property
    def device(self) -> torch.device:
        return self._packed.codes.device

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """The same weight on a device."""
        device = torch.device(device)  # a dtype fails here, rather than converting the codes
        return QuantizedWeight(self._packed.map(lambda tensor: tensor.to(device)), self._scheme, self._origin)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float32 and rounded once to `dtype`."""
        if dtype is torch.float64:
            return self.dequantize().double()
        return ops.dequantize(self._packed, dtype)

    def to_fnuz(self) -> "QuantizedWeight":
        """An FP8 weight with the same values in the fnuz format, which is what gfx942 (MI300) computes in.

        A byte read as fnuz has half its value, so the scales double. 0x80 would turn from -0 into NaN, and becomes 0.
        """
        element = {E4M3FN: E4M3FNUZ, E5M2: E5M2FNUZ}.get(self._scheme.element)
        if element is None:
            raise QuantscopeError(f"Only e4m3fn and e5m2 weights convert to fnuz, and this one is {self.scheme}.")
        if where := self._find_bad_code():
            raise QuantscopeError(f"The weight is NaN or infinite at {where}, which fnuz would read as a number.")
        packed = self._packed
        codes = packed.codes.masked_fill(packed.codes == 0x80, 0)
        is_mx = self._scheme.scales == E8M0
        doubled = packed.scales + 1 if is_mx else 2 * decode_scales(packed.scales, packed.layout.scale_format)
        converted = assemble(replace(self._scheme, element=element), self.shape, codes, doubled)
        if where := converted._find_bad_scale():
            raise QuantscopeError(f"The scale at {where} is too large to double.")
        return converted

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.scheme}, shape={list(self.shape)}, nbytes={self.nbytes:,})"

    # The rest is for this package.

    def _matrices(self) -> "list[QuantizedWeight]":
        """Each expert of a stack, or else the one matrix."""
        if len(self.shape) == 2:
            return [self]
        return [QuantizedWeight(self._packed.expert(index), self._scheme) for index in range(self.shape[0])]

    def _find_bad_scale(self) -> str | None:
        """Where the first NaN or infinite scale is, in words."""
        scales, (_, scale_format, rows, columns, width, _) = self._packed.scales, self._packed.layout
        bad = scales == NAN_SCALE if scale_format == layout.E8M0 else ~decode_scales(scales, scale_format).isfinite()
        if not bad.any():
            return None
        found = bad.nonzero()
        *expert, row, block = found[0].tolist()
        inputs = f"inputs {block * columns} to {min(width, (block + 1) * columns) - 1}"
        place = f"row {row * rows}, {inputs if self._packed.permutation is None else f'group {block}'}"
        others = f" (and {len(found) - 1:,} more blocks)" if len(found) > 1 else ""
        return "".join(f"expert {index}, " for index in expert) + place + others

    def _find_bad_code(self) -> str | None:
        bad = not_finite(self._scheme.element, self._packed.codes)
        return str(bad.nonzero()[0].tolist()) if bad is not None and bad.any() else None


def assemble(
    scheme: Scheme,
    shape: Sequence[int],
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    global_scale: Tensor | None = None,
    permutation: Tensor | None = None,
    groups: Tensor | None = None,
) -> QuantizedWeight:
    """From the tensors that `Packed` describes, with float scales as floats."""
    if scheme.scales == FLOAT:
        scale_format = next(key for key, dtype in FLOAT_SCALES.items() if dtype is scales.dtype)
    else:
        scale_format = layout.E4M3 if scheme.scales == E4M3 else layout.E8M0
    described = Layout(
        scheme.element.encoding, scale_format, *scheme.block_in(tuple(shape)), shape[-1], scheme.global_divides
    )
    outer = None if global_scale is None else as_bits(global_scale.float().reshape(shape[:-2]))
    packed = Packed(described, codes, as_bits(scales), zeros, outer, permutation, groups)
    return QuantizedWeight(packed.map(Tensor.contiguous), scheme)


def as_bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


@dataclass(frozen=True)
class _StackOrigin:
    experts: tuple[Origin, ...]

    def load(self) -> QuantizedWeight:
        return stack([origin.load() for origin in self.experts])

    def is_intact(self) -> bool:
        return all(origin.is_intact() for origin in self.experts)


def stack(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Matrices of one shape and scheme as a stack. Each keeps its own scales, zero points and permutation."""
    if not weights or not all(isinstance(weight, QuantizedWeight) and len(weight.shape) == 2 for weight in weights):
        raise QuantscopeError("Expected a QuantizedWeight matrix for each expert.")
    first, parts = weights[0], [weight._packed for weight in weights]
    for index, weight in enumerate(weights):
        if (weight.shape, weight._packed.layout) != (first.shape, first._packed.layout):
            raise QuantscopeError(f"The experts of a stack must be alike, but 0 is {first} and {index} is {weight}.")
    # What an expert lacks and another has is filled with what its absence means.
    neutral = {
        "zeros": lambda part: torch.zeros_like(part.scales, dtype=torch.int8),
        "permutation": lambda part: torch.arange(first.shape[1], dtype=torch.int32, device=first.device),
        "groups": lambda part: column_blocks(part).int(),
    }
    stacked = {}
    for name in Packed._fields[1:]:
        tensors = [getattr(part, name) for part in parts]
        if any(tensor is not None for tensor in tensors):
            filled = [neutral[name](part) if own is None else own for part, own in zip(parts, tensors, strict=True)]
            stacked[name] = torch.stack(filled)
    origins = tuple(weight._origin for weight in weights if weight._origin is not None)
    origin = _StackOrigin(origins) if len(origins) == len(weights) else None
    return QuantizedWeight(Packed(first._packed.layout, **stacked), first._scheme, origin)
