"""JSON from a checkpoint: bounded in size and depth, and never ambiguous."""

import json
from pathlib import Path
from typing import Any

from quantscope.errors import QuantscopeError
from quantscope.files import explained

MAX_BYTES = 100_000_000  # also the safetensors format's limit for a header
MAX_DEPTH = 32

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    with explained("read", path):
        if not path.is_file():
            raise QuantscopeError(f"{path} is not a file. If it is a link, its target is gone.")
        if path.stat().st_size > MAX_BYTES:
            raise QuantscopeError(f"{path} is larger than {MAX_BYTES:,} bytes, which no real config or index is.")
        return parse_json(path.read_bytes(), str(path))


def parse_json(data: bytes, where: str) -> Json:
    """A JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        value = json.loads(data, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise QuantscopeError(f"{where} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise QuantscopeError(f"{where} should hold a JSON object, but holds {value!r:.60}.")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise QuantscopeError(f"{where} is nested more than {MAX_DEPTH} levels deep.")
    return value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> Json:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] != value:
                raise ValueError(f"the key {key!r} has two different values")
    return result
