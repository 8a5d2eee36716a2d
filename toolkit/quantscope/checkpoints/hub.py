"""Checkpoints on the Hugging Face Hub, through huggingface_hub's cache, tokens and offline mode."""

import re
from pathlib import Path

from quantscope.checkpoints import dialects
from quantscope.checkpoints.folders import COMPANIONS, CONFIG, INDEX, choose_files
from quantscope.errors import QuantscopeError


class HubError(QuantscopeError):
    """A repository could not be fetched, and is not in the cache."""


def is_hub_id(source: object) -> bool:
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) is not None
    return is_name and not str(source).endswith((".safetensors", ".json"))


def download(repo: str) -> Path:
    """The cache's folder for a repository. Its config comes first, so that an unread dialect costs no weights."""
    import huggingface_hub as hub

    try:
        names = [file.rfilename for file in hub.HfApi().model_info(repo, timeout=15).siblings or ()]
        small = [name for name in (CONFIG, INDEX, *dialects.SIDE_FILES) if name in names]
        folder = Path(hub.snapshot_download(repo, allow_patterns=small))
        dialects.recognize(folder)
        weights, _ = choose_files(folder, [name for name in names if "/" not in name])
        return Path(hub.snapshot_download(repo, allow_patterns=[*small, *weights, *COMPANIONS]))
    except QuantscopeError:
        raise
    except Exception as error:  # huggingface_hub's errors and its HTTP client's have no common base
        config = hub.try_to_load_from_cache(repo, CONFIG)
        if isinstance(config, str) and _has_weights(Path(config).parent):
            return Path(config).parent
        raise _failure(repo, error) from error


def _has_weights(folder: Path) -> bool:
    try:
        weights, _ = choose_files(folder, [child.name for child in folder.iterdir()])
    except QuantscopeError:
        return False
    return all((folder / name).is_file() for name in weights)


def _failure(repo: str, error: Exception) -> HubError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        reason = f"the Hub answered {status}. Check the name, and run `hf auth login` if it is private or gated"
    else:
        first_line = str(error).strip().partition("\n")[0]
        reason = f"it could not be downloaded ({first_line or type(error).__name__})"
    return HubError(f"{repo} does not exist as a local path, and as a Hugging Face Hub id {reason}.")
