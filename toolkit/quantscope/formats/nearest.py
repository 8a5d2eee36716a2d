"""Quantizing a float matrix by rounding to nearest."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantscope.errors import QuantscopeError
from quantscope.formats.elements import E4M3FN, encode
from quantscope.formats.joining import stack
from quantscope.formats.schemes import E4M3, E8M0, TENSOR, Scheme, get_scheme
from quantscope.formats.weight import QuantizedWeight, assemble
from quantscope_kernels import layout, rounding
from quantscope_kernels.codes import decode_scales, pack
from quantscope_kernels.ops import DTYPES

CHUNK_VALUES = 1 << 18


def quantize(
    tensor: Tensor,
    scheme: str | Scheme = "mxfp4",
    *,
    scale_rule: str | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
) -> QuantizedWeight:
    """Round a float matrix [out, in], or a stack [experts, out, in], to a scheme's nearest values, ties to even.

    For the MX schemes, `scale_rule` is `"even"` (the default, as in Quark), `"floor"` (the OCP rule) or `"ceil"`. For
    the integer ones, `group_size` is -1 for a scale per channel, and `symmetric=False` adds zero points.
    """
    scheme = get_scheme(scheme, scale_rule, group_size, symmetric)
    is_float = isinstance(tensor, Tensor) and tensor.dtype in (*DTYPES, torch.float64)
    if not is_float or tensor.ndim not in (2, 3) or tensor.numel() == 0:
        found = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise QuantscopeError(f"Expected a float tensor [out, in] of 16 bits or more to quantize, but found {found}.")
    if tensor.ndim == 3:
        return stack([quantize(matrix, scheme) for matrix in tensor])
    scheme.check_width(tensor.shape[1])
    tensor = tensor.detach()

    low, high = _to_float32(torch.stack(tensor.aminmax()))
    if not (amax := torch.maximum(-low, high)).isfinite():
        row, column = (~_to_float32(tensor).isfinite()).nonzero()[0].tolist()
        raise QuantscopeError(f"Cannot quantize NaN or infinity, found in row {row}, input {column}.")
    block_rows = 1 if scheme.block == TENSOR else scheme.block[0]
    parts = [_quantize_rows(tensor[rows], scheme, amax) for rows in row_chunks(tensor.shape, block_rows)]
    codes, scales, *zeros = (torch.cat(pieces) for pieces in zip(*parts, strict=True))
    outer = rounding.global_scale_for(amax, scheme.element.encoding) if scheme.scales == E4M3 else None
    scales = scales[:1].clone() if scheme.block == TENSOR else scales
    return assemble(scheme, tensor.shape, codes, scales, zeros[0] if zeros else None, outer)


def row_chunks(shape: torch.Size, multiple: int = 1) -> Iterator[slice]:
    """Runs of rows small enough that their temporaries stay in cache."""
    step = max(1, CHUNK_VALUES // max(1, shape[1] * multiple)) * multiple
    return (slice(start, start + step) for start in range(0, shape[0], step))


def _quantize_rows(rows: Tensor, scheme: Scheme, amax: Tensor) -> list[Tensor]:
    """Their codes, their scales, and any zero points. `amax` is the whole matrix's."""
    (height, width), (down, across) = rows.shape, scheme.block_in(rows.shape)
    grid = (
        pad(_to_float32(rows), (0, -width % across, 0, -height % down))
        .unflatten(1, (-1, across))
        .unflatten(0, (-1, down))
    )
    blocks = grid.transpose(1, 2).flatten(2).contiguous()  # [blocks down, blocks across, values]
    stored, scale, zero = _choose_scales(blocks, scheme, amax, rows.dtype)
    elements = rounding.quantize_elements(blocks, scheme.element.encoding, scale, zero)
    codes = encode(scheme.element, elements).unflatten(2, (down, across)).transpose(1, 2).flatten(2).flatten(0, 1)
    zeros = [] if zero is None else [zero.squeeze(-1).to(torch.int8)]
    return [pack(codes[:height, :width], scheme.element.bits), stored.squeeze(-1), *zeros]


def _choose_scales(
    blocks: Tensor, scheme: Scheme, amax: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each block's scale as it is stored and as it will be applied, and its zero point."""
    element = scheme.element.encoding
    if scheme.scales == E8M0:
        stored = rounding.scale_bytes(blocks, element, scheme.carry)
        return stored, decode_scales(stored, layout.E8M0), None
    peaks = amax.view(1, 1, 1) if scheme.block == TENSOR else blocks.abs().amax(-1, keepdim=True)
    if scheme.scales == E4M3:
        outer = rounding.global_scale_for(amax, element)
        inner = rounding.two_level_scale(peaks, element, outer, divides=False)
        return encode(E4M3FN, inner), inner * outer, None
    # Scales of small groups are a good part of the size, so they keep a 16-bit tensor's dtype.
    scale_dtype = dtype if scheme.element.bits < 8 and dtype.itemsize == 2 else torch.float32
    if scheme.symmetric:
        stored = rounding.symmetric_scale(peaks, element).to(scale_dtype)
        return stored, stored.float(), None
    exact, low = rounding.asymmetric_scale(blocks, element)
    stored = exact.to(scale_dtype)
    return stored, stored.float(), rounding.zero_point(low, stored.float(), element)


def _to_float32(x: Tensor) -> Tensor:
    """float64 is rounded to odd, so that a value just off a tie does not land on it and get rounded twice."""
    narrow = x.float()
    if x.dtype is not torch.float64:
        return narrow
    toward_zero = narrow.view(torch.int32) - ((narrow.abs() > x.abs()) & narrow.isfinite()).int()
    return (toward_zero | (narrow != x).int()).view(torch.float32)
