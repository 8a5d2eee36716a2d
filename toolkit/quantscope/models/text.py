"""From text or token ids to the windows that models are scored on."""

import codecs
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantscope.checkpoints.checkpoint import Checkpoint
from quantscope.errors import QuantscopeError
from quantscope.files import PathLike, as_path, explained

Tokens = Tensor | Sequence[int] | Sequence[Sequence[int]]

BUNDLED = Path(__file__).parent.parent / "data" / "text.txt"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class TokenizerError(QuantscopeError):
    """No tokenizer is there, or it cannot be loaded."""


def text_file(text: PathLike | None) -> Path | None:
    """The file that `text` stands for: a path does, and so does a string that names one."""
    if text is None:
        return None
    if isinstance(text, str) and not os.path.isfile(os.path.expanduser(text.replace("\0", ""))):  # noqa: PTH111, PTH113
        if re.fullmatch(r"\S+\.(txt|md|jsonl?)", text):
            raise QuantscopeError(f"The text file {text} does not exist.")
        return None
    return as_path(text)


def read_text(text: PathLike | None) -> str:
    """A file's contents, a string as it is, or for None the bundled text."""
    path = BUNDLED if text is None else text_file(text)
    if path is None:
        return str(text)
    with explained("read", path):
        data = path.read_bytes()
    try:
        decoded = data.decode(next((codec for mark, codec in _MARKS if data.startswith(mark)), "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise QuantscopeError(f"{path} is not UTF-8: see byte {error.start:,}. Save it as UTF-8.") from error
    if "\0" in decoded:
        raise QuantscopeError(f"{path} is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")
    return decoded.replace("\r\n", "\n").replace("\r", "\n")


def load_tokenizer(*checkpoints: Checkpoint) -> Any:
    """The tokenizer of the first checkpoint that has one."""
    import transformers

    owner = next((checkpoint for checkpoint in checkpoints if checkpoint._has_tokenizer), None)
    if owner is None:
        names = " or ".join(dict.fromkeys(checkpoint.name for checkpoint in checkpoints))
        raise TokenizerError(f"There is no tokenizer in {names}, so text cannot be scored.")
    try:
        return transformers.AutoTokenizer.from_pretrained(owner.path, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise TokenizerError(f"The tokenizer of {owner.name} cannot be loaded: {error}") from error


def tokenize(tokenizer: Any, text: str, max_tokens: int) -> Tensor:
    """The text's first tokens, without special ones. A long text is not tokenized to its end."""
    length = 8 * max_tokens + 4096
    while True:
        ids = tokenizer(text[:length], add_special_tokens=False, verbose=False)["input_ids"]
        if length >= len(text) or len(ids) > max_tokens + 256:  # the cut can only have changed the last few
            return torch.tensor(ids[:max_tokens], dtype=torch.int64)
        length *= 2


def split_windows(tokens: Tokens, window: int, max_tokens: int) -> list[Tensor]:
    """Consecutive windows of the first `max_tokens` ids. Each row of a 2-D input starts a new one."""
    try:
        ids = torch.as_tensor(tokens)
    except (ValueError, TypeError, RuntimeError) as error:
        raise QuantscopeError(f"tokens must be a list or a rectangular array of token ids: {error}") from error
    if ids.ndim not in (1, 2) or (ids.numel() and (ids.is_floating_point() or ids.dtype is torch.bool)):
        raise QuantscopeError(f"tokens must be integers in 1 or 2 dimensions, but are {ids.dtype} {list(ids.shape)}.")
    rows = ids.flatten()[:max_tokens].to("cpu", torch.int64).split(max(1, ids.shape[-1]))
    windows = [piece for row in rows for piece in row.split(window) if len(piece) > 1]
    if not windows:
        raise QuantscopeError("There is nothing to score: a window needs at least 2 tokens.")
    return windows
