"""The safetensors format: an 8-byte length, a JSON header of that length, then the tensors' bytes.

Tensors are read into memory of their own rather than mapped, so that load times and memory figures are honest,
and a file that changes later cannot change a layer.
"""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from quantscope.checkpoints.jsonfiles import MAX_BYTES, parse_json
from quantscope.errors import QuantscopeError
from quantscope.files import explained

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
DTYPES = FLOATS | {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.uint8,
}


class Entry(NamedTuple):
    """What a header says about a tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


@dataclass(frozen=True, slots=True)
class StoredTensor:
    entry: Entry
    path: Path
    offset: int
    stamp: tuple[int, int]  # of the file, when its header was read

    def slab(self, index: int) -> "StoredTensor":
        """`tensor[index]`, to be read on its own."""
        entry = self.entry._replace(shape=self.entry.shape[1:])
        return StoredTensor(entry, self.path, self.offset + index * entry.nbytes, self.stamp)

    def is_intact(self) -> bool:
        try:
            return _stamp(self.path) == self.stamp
        except OSError:
            return False

    def read(self) -> Tensor:
        data = torch.empty(self.entry.nbytes, dtype=torch.uint8, device="cpu")
        with explained("read", self.path), self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.numpy().data) != len(data) or _stamp(file.fileno()) != self.stamp:
                raise QuantscopeError(f"{self.path} has changed since it was opened. Open the checkpoint again.")
        return data.view(DTYPES[self.entry.dtype]).view(self.entry.shape)


def read_header(path: Path) -> dict[str, StoredTensor]:
    with explained("read", path), path.open("rb") as file:
        stamp, start = _stamp(file.fileno()), file.read(64)
        size, length = stamp[0], int.from_bytes(start[:8], "little")
        if start.startswith(b"version https://git-lfs"):
            raise QuantscopeError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if size > 8 and (length > MAX_BYTES or start[8:9] != b"{"):
            raise QuantscopeError(f"{path} is not a safetensors file: it starts with {start[:12]!r}.")
        if size <= 8 or 8 + length > size:
            raise QuantscopeError(f"{path} is truncated: its {size:,} bytes end inside the header. Download it again.")
        file.seek(8)
        header = parse_json(file.read(length), f"The header of {path}")
    header.pop("__metadata__", None)

    tensors, end = {}, 0
    for begin, entry in sorted((_parse_entry(path, *item) for item in header.items()), key=_extent):
        if begin != end:
            fault = "overlaps the tensor before it" if begin < end else "follows a gap"
            raise QuantscopeError(f"{path} is damaged: {entry.name} {fault}.")
        tensors[entry.name] = StoredTensor(entry, path, 8 + length + begin, stamp)
        end += entry.nbytes
    if (declared := 8 + length + end) != size:
        fault = "truncated" if size < declared else "damaged"
        raise QuantscopeError(
            f"{path} is {fault}: its header declares {declared:,} bytes, but it has {size:,}. Download it again."
        )
    return tensors


def write_file(path: Path, entries: list[Entry], tensors: Iterable[Tensor]) -> None:
    """Write tensors as they are produced, in the order of `entries`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    for entry in sorted(entries, key=lambda entry: -DTYPES[entry.dtype].itemsize):  # widest first, so all are aligned
        offsets[entry.name], end = end, end + entry.nbytes
        header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (offsets[entry.name], end)}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    stream = iter(tensors)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for entry in entries:
            tensor = next(stream)
            if (tensor.dtype, tensor.shape) != (DTYPES[entry.dtype], entry.shape):
                raise ValueError(f"{entry.name} was planned as {entry}, but is {tensor.dtype} {list(tensor.shape)}")
            file.seek(8 + len(encoded) + offsets[entry.name])
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            del tensor  # before the next one is made


def _parse_entry(path: Path, name: str, fields: object) -> tuple[int, Entry]:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if (
            len(shape) <= 8
            and all(type(number) is int and number >= 0 for number in (*shape, begin, end))
            and math.prod(max(1, side) for side in shape) < 1 << 48
        ):
            if dtype not in DTYPES:
                raise QuantscopeError(f"{path}: {name} has the dtype {dtype}, which this version does not read.")
            entry = Entry(name, dtype, tuple(shape))
            if entry.nbytes == end - begin:
                return begin, entry
            raise QuantscopeError(f"{path} is damaged: {name} is {entry}, but has {end - begin:,} bytes.")
    raise QuantscopeError(f"{path} is damaged: the header's entry for {name} is {fields!r:.120}.")


def _extent(placed: tuple[int, Entry]) -> tuple[int, int]:
    return placed[0], placed[1].nbytes


def _stamp(file: Path | int) -> tuple[int, int]:
    status = os.stat(file)  # noqa: PTH116 - it may be a descriptor
    return status.st_size, status.st_mtime_ns
