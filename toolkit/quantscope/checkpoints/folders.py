"""Which files in a folder make up the checkpoint."""

import re
from collections.abc import Collection
from pathlib import Path

from quantscope.checkpoints.jsonfiles import read_json
from quantscope.checkpoints.tensors import StoredTensor, read_header
from quantscope.errors import QuantscopeError, some
from quantscope.files import explained

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
# Data that travels with the weights. No code, and nothing pickled.
COMPANIONS = (
    *TOKENIZER_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)

_SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a folder or a file. One shard, or the config, stands for its whole checkpoint."""
    folder = path if path.is_dir() else path.parent
    with explained("list", folder):
        names = sorted(child.name for child in folder.iterdir())
    files, index = choose_files(folder, names, None if path == folder or path.name in (CONFIG, INDEX) else path.name)

    tensors: dict[str, StoredTensor] = {}
    for file in files:
        if not (folder / file).is_file():
            raise QuantscopeError(f"{folder}: the weight file {file} is missing. Finish the download.")
        for name, tensor in read_header(folder / file).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise QuantscopeError(f"{folder}: {name} is in both {tensors[name].path.name} and {file}.")
    if absent := [name for name, file in index.items() if name not in tensors or tensors[name].path.name != file]:
        raise QuantscopeError(f"{folder / INDEX} names tensors that their shards do not hold: {some(absent)}.")
    if not tensors:
        raise QuantscopeError(f"{path} holds no tensors.")
    return tensors


def choose_files(folder: Path, names: Collection[str], chosen: str | None = None) -> tuple[list[str], dict[str, str]]:
    """The weight files among `names`, and the index's map from tensor to file if it applies."""
    if chosen is None and WEIGHTS in names:
        chosen = WEIGHTS
    elif chosen is not None and not chosen.lower().endswith(".safetensors"):
        raise QuantscopeError(f"{folder / chosen} is not a .safetensors file.{other_formats([chosen])}")

    if INDEX in names and chosen != WEIGHTS:
        index = _read_index(folder / INDEX)
        if chosen is None or chosen in index.values():
            return sorted(set(index.values())), index
    candidates = [chosen] if chosen else [n for n in names if n.endswith(".safetensors") and not n.startswith(".")]
    if not candidates:
        raise QuantscopeError(f"{folder} holds no weights: it has no .safetensors file.{other_formats(names)}")
    sets = {_whole_set(name) for name in candidates}
    if len(sets) > 1:
        raise QuantscopeError(f"{folder} has several weight files and no index: {some(candidates)}. Name one.")
    return list(sets.pop()), {}


def _whole_set(name: str) -> tuple[str, ...]:
    if not (shard := _SHARD.fullmatch(name)):
        return (name,)
    return tuple(f"{shard[1]}-{number:05}-of-{shard[2]}.safetensors" for number in range(1, int(shard[2]) + 1))


def _read_index(path: Path) -> dict[str, str]:
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index:
        raise QuantscopeError(f"{path} has no weight_map.")
    for file in index.values():
        if not isinstance(file, str) or not re.fullmatch(r"[^/\\:\0]+\.safetensors", file):
            raise QuantscopeError(f"{path} names {file!r:.80}, which is not a .safetensors file in its own folder.")
    return index


def other_formats(names: Collection[str]) -> str:
    if any(name.endswith(".gguf") for name in names):
        return " GGUF is not supported."
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        return f" Pickle files ({some(pickles)}) can run code, so they are never opened. Convert them to safetensors."
    return ""
