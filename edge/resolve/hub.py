"""Which commit a Hub id stands for, by the Hugging Face Hub and by its cache on this machine. Nothing is downloaded."""

import functools
import hashlib
import json
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from edge.resolve.folders import is_model_file
from edge.storage import gguf_names
from edge.storage.hub import reason_for, with_retries

T = TypeVar("T")

BRIEF_S = 1.0  # how long to wait for the Hub when there is a model that could run at once
PATIENT_S = 10.0  # how long to wait when there is no such model, or the Hub has just answered

_LOG = logging.getLogger("edge")
_WITHHELD = (401, 403, 404)


def repository_of(model: str) -> str:
    """The Hub id in OWNER/NAME or OWNER/NAME:TAG."""
    return model.partition(":")[0]


def head_commit(repository: str, seconds: float, *, retries: bool = False) -> str | None:
    """The latest commit of `main`, or None if the Hub does not tell within so many seconds.

    With `retries`, a Hub that is busy is asked again.
    """
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return None
    from huggingface_hub import errors, get_hf_file_metadata, get_session, hf_hub_url  # slow to import

    def ask() -> str | None:
        try:
            return get_hf_file_metadata(hf_hub_url(repository, "config.json"), timeout=seconds).commit_hash
        except errors.RemoteEntryNotFoundError as error:  # a model may have no such file, and is still at some commit
            commit: str | None = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
            return commit

    try:
        get_session()  # it loads the certificates, which on a slow machine would use up the Hub's time
        ask_in_time = functools.partial(_call_with_timeout, seconds, ask)
        return with_retries(ask_in_time) if retries else ask_in_time()
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        is_withheld = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in _WITHHELD
        if is_withheld and cached_commit(repository):
            cause = "it is gone, private or gated (see `hf auth login`)"
            _LOG.warning("cannot look for a newer %s, as %s: the copy on this machine is used", repository, cause)
        else:
            _LOG.debug("cannot look for a newer %s: %s", repository, reason_for(error))
        return None


def model_files(model: str, commit: str) -> str | None:
    """A digest of the commit's files that a conversion may depend on, or None if the Hub does not tell."""
    from huggingface_hub import HfApi

    def ask() -> str:
        return _digest(model, HfApi().list_repo_tree(repository_of(model), revision=commit, recursive=True))

    try:
        return _call_with_timeout(PATIENT_S, ask)
    except Exception:  # the conversion that follows will say what is wrong
        return None


def cached_model_files(model: str, commit: str) -> str | None:
    """The digest of `model_files` from the Hub's cache, or None if that lacks the commit's listing."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return _digest(model, get_cached_repo_tree(repository_of(model), revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return None


def cached_commit(repository: str, since: float = 0) -> str | None:
    """The commit of `main` that the Hub's cache last heard of, unless that was before the time `since`."""
    reference = _cache_folder(repository) / "refs" / "main"
    try:
        return reference.read_text().strip() if reference.stat().st_mtime >= since else None
    except (OSError, ValueError):
        return None


def cached_snapshot(repository: str) -> Path | None:
    """The folder of the `cached_commit`, if any of its files has been downloaded."""
    commit = cached_commit(repository)
    if not commit:
        return None
    folder = _cache_folder(repository) / "snapshots" / commit
    return folder if folder.is_dir() else None


def _cache_folder(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().absolute() / f"models--{repository.replace('/', '--')}"


def _digest(model: str, listing: Iterable[Any]) -> str:
    counts = gguf_names.has_suffix if gguf_names.on_hub(model) else is_model_file
    blobs = {item.path: getattr(item, "blob_id", None) for item in listing if counts(item.path)}
    return hashlib.sha256(json.dumps(blobs, sort_keys=True).encode()).hexdigest()


def _call_with_timeout(seconds: float, request: Callable[[], T]) -> T:
    """Call `request`, and raise TimeoutError after `seconds`.

    The Hub client's own timeouts cover neither DNS nor a reply that trickles in.
    """
    outcomes: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcomes.put(request())
        except Exception as error:
            outcomes.put(error)

    threading.Thread(target=run, name="edge-hub", daemon=True).start()  # an executor's thread would hold up the exit
    try:
        outcome = outcomes.get(timeout=seconds)
    except queue.Empty:
        raise TimeoutError(f"no answer in {seconds:g} s") from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
