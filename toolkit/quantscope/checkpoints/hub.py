"""Checkpoints on the Hugging Face Hub, through huggingface_hub's cache, tokens and offline mode."""

import re
from collections.abc import Iterable
from pathlib import Path

from quantscope.checkpoints import dialects
from quantscope.checkpoints.folders import COMPANIONS, CONFIG, INDEX, choose_files, other_formats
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
        listed = hub.HfApi().model_info(repo, timeout=15).siblings or ()
        names = [file.rfilename for file in listed if "/" not in file.rfilename]
        configs = [name for name in (CONFIG, *dialects.SIDE_FILES) if name in names]
        if not configs:
            raise QuantscopeError(f"The Hub repository {repo} has no {CONFIG}.{other_formats(names)}")
        folder = Path(hub.hf_hub_download(repo, configs[0])).parent

        def fetch(wanted: Iterable[str]) -> None:
            for name in filter(names.__contains__, wanted):
                hub.hf_hub_download(repo, name, revision=folder.name)  # the config's commit

        fetch([INDEX, *configs])
        dialects.recognize(folder)
        fetch([*COMPANIONS, *choose_files(folder, names)[0]])
        return folder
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
