"""Fetches what a conversion reads from the Hugging Face Hub, and nothing else."""

import errno
import glob
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edge.errors import CheckpointError, EdgeError, StorageError

_CLIENT_LOG = logging.getLogger("huggingface_hub._snapshot_download")
_UNWRITABLE = (errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.EROFS)


def download(repository: str, files: Sequence[str], commit: str | None = None) -> Path:
    """The folder that holds those of `files` that the repository has. Offline, the Hub's own cache serves."""
    from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """The Hub client draws its count of files also where standard error is not a terminal."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            hidden = {} if sys.stderr and sys.stderr.isatty() else {"disable": True}
            super().__init__(*arguments, **options | hidden)  # type: ignore[no-untyped-call]

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")  # each file here is optional

    _CLIENT_LOG.addFilter(is_news)
    try:
        patterns = [*map(glob.escape, files)]
        return Path(snapshot_download(repository, revision=commit, allow_patterns=patterns, tqdm_class=Bar))
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        raise _explained(repository, error) from error
    finally:
        _CLIENT_LOG.removeFilter(is_news)


def _explained(repository: str, error: Exception) -> EdgeError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        advice = f"accept its terms at huggingface.co/{repository}, then run `hf auth login`"
        return CheckpointError(f"{repository} is gated: {advice}")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        advice = "check the spelling or, if it is private, run `hf auth login`"
        return CheckpointError(f"{repository} is neither a folder nor a model on the Hub: {advice}")
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        place = error.filename or constants.HF_HUB_CACHE
        return StorageError(f"cannot download {repository} to {place}: {error.strerror}. HF_HOME sets that folder")
    cause = error.__cause__ or error
    refused = getattr(getattr(cause, "response", None), "status_code", None) in (401, 403)
    advice = "check HF_TOKEN, or run `hf auth login`" if refused else "check the name and the network"
    reason = str(cause).strip().partition("\n")[0]
    return CheckpointError(f"cannot download {repository} ({reason}): {advice}, or give a local folder")
