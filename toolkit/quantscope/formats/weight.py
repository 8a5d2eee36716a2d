"""A quantized matrix, whoever wrote it, and making one by rounding to nearest."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from quantscope.errors import QuantscopeError
from quantscope.formats.elements import encode, pack
from quantscope.formats.schemes import Scheme, get_scheme
from quantscope_kernels import ops
from quantscope_kernels.rounding import NAN_SCALE, scale_bytes, scale_values

CHUNK_VALUES = 1 << 18


class QuantizedWeight:
    """An immutable matrix [out, in], where `weight[o, i] = element(code[o, i]) * scale[o, i // 32]`.

    Get one from `quantize` or `Checkpoint.weight`. The constructor and the underscored fields belong to this package.
    """

    __slots__ = ("_codes", "_reread", "_scales", "_scheme")

    def __init__(
        self, codes: Tensor, scales: Tensor, scheme: Scheme, reread: "Callable[[], QuantizedWeight] | None" = None
    ) -> None:
        self._codes = codes
        self._scales = scales
        self._scheme = scheme
        self._reread = reread  # gets this weight from its file again, so that a layer need not keep it

    @property
    def scheme(self) -> str:
        return self._scheme.name

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._scales.shape[0], self._scales.shape[1] * self._scheme.group_size))

    @property
    def nbytes(self) -> int:
        """Bytes of codes and scales."""
        return self._codes.nbytes + self._scales.nbytes

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """The same weight on a device."""
        device = torch.device(device)  # a dtype fails here, rather than converting the codes
        return QuantizedWeight(self._codes.to(device), self._scales.to(device), self._scheme, self._reread)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The matrix [out, in], computed in float32 and rounded once to `dtype`."""
        if dtype is torch.float64:
            return self.dequantize().double()
        return ops.dequantize(self._codes, self._scales, dtype)

    def _rows(self, rows: slice) -> "QuantizedWeight":
        return QuantizedWeight(self._codes[rows], self._scales[rows], self._scheme)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.scheme}, shape={list(self.shape)}, nbytes={self.nbytes:,})"


def quantize(tensor: Tensor, scheme: str | Scheme = "mxfp4", *, scale_rule: str | None = None) -> QuantizedWeight:
    """Round a float matrix [out, in] to the nearest values of a scheme, with ties to even.

    `scale_rule` is `"even"` (the default, as in Quark), `"floor"` (the OCP rule) or `"ceil"`.
    """
    scheme = get_scheme(scheme, scale_rule)
    if not isinstance(tensor, Tensor) or tensor.ndim != 2 or tensor.dtype not in (*ops.DTYPES, torch.float64):
        found = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise QuantscopeError(f"Expected a float tensor [out, in] of 16 bits or more to quantize, but found {found}.")
    tensor = tensor.detach()
    codes, scales = (tensor.new_empty(shape, dtype=torch.uint8) for shape in scheme.packed_shapes(*tensor.shape))
    for rows in row_chunks(tensor.shape):
        blocks = _to_float32(tensor[rows]).contiguous().unflatten(1, (scales.shape[1], scheme.group_size))
        scales[rows] = scale_bytes(blocks, scheme.carry, scheme.element.emax)
        codes[rows] = pack(encode(scheme.element, blocks / scale_values(scales[rows]).unsqueeze(-1)).flatten(1))
    if where := find_nan_scale(scales, scheme):
        raise QuantscopeError(f"Cannot quantize NaN or infinity, found in {where}.")
    return QuantizedWeight(codes, scales, scheme)


def find_nan_scale(scales: Tensor, scheme: Scheme) -> str | None:
    """Where the first NaN scale is, in words."""
    if scales.numel() == 0 or scales.max() != NAN_SCALE:
        return None
    found = (scales == NAN_SCALE).nonzero()
    row, block = found[0].tolist()
    others = f" (and {len(found) - 1:,} more blocks)" if len(found) > 1 else ""
    return f"row {row}, inputs {block * scheme.group_size} to {(block + 1) * scheme.group_size - 1}{others}"


def row_chunks(shape: torch.Size) -> Iterator[slice]:
    """Runs of rows small enough that their temporaries stay in cache."""
    step = max(1, CHUNK_VALUES // max(1, shape[1]))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def _to_float32(x: Tensor) -> Tensor:
    """float64 is rounded to odd, so that a value just off a tie does not land on it and get rounded twice."""
    narrow = x.float()
    if x.dtype is not torch.float64:
        return narrow
    toward_zero = narrow.view(torch.int32) - ((narrow.abs() > x.abs()) & narrow.isfinite()).int()
    return (toward_zero | (narrow != x).int()).view(torch.float32)
