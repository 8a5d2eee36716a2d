"""The operations in plain torch, for any device. Slow, but memory stays bounded: one tile is expanded at a time."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from quantscope_kernels.mxfp4 import BLOCK, MAGNITUDES
from quantscope_kernels.rounding import round_elements, scale_bytes, scale_values

TILE_WEIGHTS = 1 << 19


def describe() -> str:
    return "torch fallback (slow)"


def linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return linear_by_tiles(x, codes, scales, bias, dequantize, TILE_WEIGHTS)


def linear_by_tiles(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    expand: Callable[[Tensor, Tensor, torch.dtype], Tensor],
    tile_weights: int,
) -> Tensor:
    """Torch's dense multiply on a few rows of the weight at a time."""
    y = x.new_empty((*x.shape[:-1], len(codes)))
    for rows in _tiles(codes, tile_weights):
        tile = expand(codes[rows], scales[rows], x.dtype)
        y[..., rows] = torch.nn.functional.linear(x, tile, None if bias is None else bias[rows])
    return y


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    out = codes.new_empty((*scales.shape, BLOCK), dtype=dtype)
    for rows in _tiles(codes, TILE_WEIGHTS):
        elements = _pairs(codes.device).index_select(0, codes[rows].flatten().int())
        out[rows] = elements.view(out[rows].shape).mul_(scale_values(scales[rows]).unsqueeze(-1))
    return out.flatten(1)


def fake_quantize(x: Tensor, carry: int) -> Tensor:
    blocks = x.float().view(-1, BLOCK)
    scales = scale_values(scale_bytes(blocks, carry, emax=2)).unsqueeze(-1)
    elements = round_elements(blocks / scales, mantissa_bits=1, emin=0, largest=MAGNITUDES[-1])
    return elements.mul_(scales).to(x.dtype).view(x.shape)


def _tiles(codes: Tensor, tile_weights: int) -> Iterator[slice]:
    step = max(1, tile_weights // (2 * codes.shape[1]))
    return (slice(start, start + step) for start in range(0, len(codes), step))


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    """The two elements in each byte: [256, 2]."""
    values = [*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)]
    return torch.tensor([(low, high) for high in values for low in values], dtype=torch.float32, device=device)
