"""Writing a checkpoint folder, a tensor at a time, so that it appears whole or not at all."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from quantscope.checkpoints.folders import COMPANIONS, CONFIG, INDEX, WEIGHTS
from quantscope.checkpoints.jsonfiles import Json
from quantscope.checkpoints.tensors import Entry, write_file
from quantscope.errors import QuantscopeError
from quantscope.files import check_writable, explained, staged

SHARD_BYTES = 5_000_000_000


def check_destination(out: Path) -> None:
    check_writable(out)
    with explained("write", out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise QuantscopeError(f"{out} already exists, and nothing is overwritten. Name a new or empty folder.")


def write_checkpoint(out: Path, config: Json, entries: list[Entry], tensors: Iterator[Tensor], beside: Path) -> None:
    """`tensors` yields what `entries` describes, in order. The tokenizer and its like are copied from `beside`."""
    shards = _split(entries)
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    with staged(out.resolve()) as draft:
        draft.mkdir()
        for file, shard in zip(files if len(shards) > 1 else [WEIGHTS], shards, strict=True):
            write_file(draft / file, shard, tensors)
        if next(tensors, None) is not None:  # this also lets a generator run to its end
            raise ValueError("there are more tensors than were planned")
        if len(shards) > 1:
            index = {entry.name: file for file, shard in zip(files, shards, strict=True) for entry in shard}
            _write_json(draft / INDEX, {"metadata": {"total_size": _size(entries)}, "weight_map": index})
        for name in COMPANIONS:
            if (beside / name).is_file():
                shutil.copyfile(beside / name, draft / name)
        _write_json(draft / CONFIG, config)  # last, so that a draft left by a crash does not load


def _split(entries: list[Entry]) -> list[list[Entry]]:
    shards: list[list[Entry]] = [[]]
    filled = 0
    for entry in entries:
        if filled and filled + entry.nbytes > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += entry.nbytes
    return shards


def _size(entries: list[Entry]) -> int:
    return sum(entry.nbytes for entry in entries)


def _write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
