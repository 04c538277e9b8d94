"""Downloads only the files that a conversion reads from the Hugging Face Hub, and tells what its cache lacks."""

import errno
import functools
import glob
import logging
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge.errors import CheckpointError, EdgeError, StorageError
from edge.storage.hub import reason_for, with_retries

_CLIENT_LOG = logging.getLogger("huggingface_hub._snapshot_download")
_UNWRITABLE = (errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.EROFS)
_SNAPSHOT = re.compile(r"models--(?P<repository>[^/]+)/snapshots/[0-9a-f]{40}")


@dataclass(frozen=True)
class HubSnapshot:
    """One commit's folder in the Hub's cache. It holds only the files that someone has downloaded."""

    repository: str
    folder: Path

    @classmethod
    def at(cls, folder: Path) -> "HubSnapshot | None":
        """The snapshot that a folder is, or None if the folder is not in the Hub's cache."""
        folder = folder.resolve()
        match = _SNAPSHOT.fullmatch("/".join(folder.parts[-3:]))
        if match is None:
            return None
        return cls(match["repository"].replace("--", "/"), folder)

    @property
    def commit(self) -> str:
        return self.folder.name

    def lists(self, name: str) -> bool | None:
        """Whether the commit has a file that is not in the folder. None if the cache does not know."""
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        if self.listing is not None:
            return name in self.listing
        # transformers keeps no listing, but leaves a mark for each file that the Hub said it does not have.
        found = try_to_load_from_cache(self.repository, name, cache_dir=self._cache, revision=self.commit)
        return False if found is _CACHED_NO_EXIST else None

    @property
    def _cache(self) -> Path:
        return self.folder.parents[2]

    @functools.cached_property
    def listing(self) -> frozenset[str] | None:
        """The names of all the commit's files, or None if the cache does not know them."""
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            files = get_cached_repo_tree(self.repository, revision=self.commit, cache_dir=self._cache)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return frozenset(file.path for file in files)


def download(repository: str, files: Sequence[str], revision: str | None = None) -> Path:
    """Downloads those of `files` that the repository has, and returns their folder.

    If the Hub does not answer, that is the folder in its cache, which may lack any of them: see `HubSnapshot`.
    """
    from huggingface_hub import errors, snapshot_download  # slow to import, and a folder does not need it
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """A progress bar that shows only on a terminal. The Hub client would draw its count of files anywhere."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            hidden = {} if sys.stderr and sys.stderr.isatty() else {"disable": True}
            super().__init__(*arguments, **options | hidden)  # type: ignore[no-untyped-call]

    def is_worth_logging(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")  # each file here is optional

    def fetch() -> Path:
        patterns = [*map(glob.escape, files)]
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=Bar))

    _CLIENT_LOG.addFilter(is_worth_logging)
    try:
        return with_retries(fetch)
    except errors.IncompleteSnapshotError as error:
        return Path(error.snapshot_path)
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repository} has no revision {revision}: give a branch, a tag or a commit") from error
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        wanted = f"{', '.join(files)} of {repository} at {revision}" if revision else repository
        raise _explain(repository, wanted, error) from error
    finally:
        _CLIENT_LOG.removeFilter(is_worth_logging)


def _explain(repository: str, wanted: str, error: Exception) -> EdgeError:
    """Turn an error of the Hub client into one that says what to do."""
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
    response = getattr(cause, "response", None)
    reason = reason_for(cause)
    is_malformed = "Bearer" in reason or "'authorization'" in reason  # a token that no header can hold
    refused = is_malformed or getattr(response, "status_code", None) in (401, 403)
    advice = "check HF_TOKEN, or run `hf auth login`" if refused else "check the name and the network"
    return CheckpointError(f"cannot download {wanted} ({reason}): {advice}, or give a local folder")
