"""Finds the cause of a failure to load an encoder, which `transformers` wraps in generic errors."""

import os
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants, errors
from safetensors import SafetensorError

_LFS_HEADER = b"version https://git-lfs"
_MODEL_FILE_SUFFIXES = (".safetensors", ".bin", ".json", ".model", ".txt")


def describe_load_error(source: str, error: BaseException) -> str:
    """Return the cause and its fix, as sentences. `source` is a hub id or a directory."""
    chain = list(_iter_causes(error))
    if Path(source).is_dir():
        if pointers := _list_lfs_pointers(Path(source)):
            return f"It has Git LFS pointers in place of {', '.join(pointers)}. Run `git lfs pull`."
    elif description := _describe_hub_error(chain):
        return description
    if any(isinstance(cause, SafetensorError) for cause in chain):
        return f"Its weights file is damaged: {_get_summary(chain[-1])} Download it again."
    if "trust_remote_code" in str(error):
        return "It needs its own Python code (trust_remote_code), which mmedge does not run."
    return _get_summary(error)


def find_http_status(error: BaseException) -> int | None:
    causes = (cause for cause in _iter_causes(error) if isinstance(cause, errors.HfHubHTTPError))
    return next((cause.response.status_code for cause in causes), None)


def _describe_hub_error(chain: list[BaseException]) -> str | None:
    for cause in chain:
        match cause:
            case errors.GatedRepoError():
                return "It is gated. Request access on its hub page, and run `hf auth login`."
            case errors.RevisionNotFoundError():
                return "The hub no longer has the revision that training used."
            case errors.RepositoryNotFoundError():
                return (
                    "There is no such directory, and the hub has no public model with that id. "
                    "Check the spelling, or run `hf auth login` if the model is private."
                )
            case errors.RemoteEntryNotFoundError():
                return None
    if status_code := find_http_status(chain[0]):
        return _describe_http_status(status_code)
    if not any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in chain):
        return None
    if constants.HF_HUB_OFFLINE:
        return "It is neither a directory nor in the hub's local cache, and HF_HUB_OFFLINE is set."
    return (
        f"It is not a directory, and {constants.ENDPOINT} is unreachable: "
        f"{_get_summary(chain[-1])} Check the connection, or set HF_HUB_OFFLINE=1 to use only the "
        "files in the local cache."
    )


def _describe_http_status(status_code: int) -> str:
    prefix = f"It is not a directory, and {constants.ENDPOINT} returned HTTP {status_code}"
    if status_code == 429:
        return f"{prefix}: the rate limit is exceeded. Retry later, or run `hf auth login`."
    if status_code >= 500:
        return f"{prefix}: the hub is unavailable. Retry later."
    if status_code == 404:
        return f"{prefix}: it has no such model. Check the spelling."
    return f"{prefix}: the request was rejected. Check the id, HF_TOKEN and any proxy."


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _list_lfs_pointers(directory: Path) -> list[str]:
    names = []
    for path in sorted(directory.iterdir()):
        if path.suffix in _MODEL_FILE_SUFFIXES and path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                if file.read(len(_LFS_HEADER)) == _LFS_HEADER:
                    names.append(path.name)
    return names


def _get_summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0] or type(error).__name__
    return first_line.rstrip(" .:") + "."
