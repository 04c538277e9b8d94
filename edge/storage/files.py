"""Paths that users give, and the one place that writes files.

A file appears whole or not at all. It never replaces an input of the work that made it, nor a file of another kind.
"""

import contextlib
import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from edge.errors import StorageError, UsageError
from edge.storage.home import is_cache_file, make_home

_DRAFT = ".edge.partial"
_GRACE_S = 60

# The files that some work reads, each under the words that name it in an error, such as "the clip".
Inputs = Mapping[str, str | os.PathLike[str] | None]


@dataclass(frozen=True)
class FileKind:
    """A kind of file that edge-lm writes for the user."""

    name: str  # with its article, as in "a bundle"
    matches: Callable[[Path], bool]  # whether an existing file is of this kind, and so may be replaced
    private: bool  # whether only its owner may read it
    cached: bool = False  # whether the cache keeps such files too, where even a damaged one may be replaced


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. Raises UsageError if the home folder is not known."""
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise UsageError(f"cannot find the home folder in {path}: write the path out in full") from error


def user_path(name: str, value: str | os.PathLike[str]) -> Path:
    """Check that the argument `name` is a path that can be looked up, whether or not anything is there."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"{name} must be a path, not {value!r}")
    path = expand_home(text)
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except OSError as error:
        raise UsageError(f"cannot use {text}: {error.strerror}") from error
    return path


def require_writable(path: Path, kind: FileKind | None = None, inputs: Inputs | None = None) -> None:
    """Raise now what `replacing` would, so that a wrong path shows before minutes of work. It makes no folder."""
    missing = [folder for folder in path.parents if not os.path.lexists(folder)]
    first_to_create = missing[-1] if missing else path
    with contextlib.suppress(StopIteration), replacing(first_to_create, kind, inputs):
        raise StopIteration  # abandons the draft, so that nothing is replaced


@contextlib.contextmanager
def replacing(path: Path, kind: FileKind | None = None, inputs: Inputs | None = None) -> Iterator[Path]:
    """Yields an empty file, which takes the place of `path`, or of what it links to, if the block ends well.

    The cache's files need no `kind`: they are always private, and can always be replaced.
    """
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name[:48]}.{secrets.token_hex(4)}{_DRAFT}"
    cached = is_cache_file(path)
    private = cached or kind is None or kind.private
    try:
        _require_replaceable(path, kind, inputs or {})
        if cached:
            make_home()
        target.parent.mkdir(parents=True, exist_ok=True)
        sweep_drafts(target.parent)
        # Whoever opens a file keeps their access, so the draft must be private from its first instant.
        mode = 0o600 if private or target.exists() else 0o666
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as held:
            with contextlib.suppress(OSError):  # where files cannot be locked, they are not swept either
                _lock(held.fileno())
            yield draft
            os.fsync(held.fileno())
            _require_replaceable(path, kind, inputs or {})  # another file may have taken the name meanwhile
            if not private:
                with contextlib.suppress(OSError):
                    shutil.copymode(target, draft)
            if sys.platform == "win32":
                held.close()
            draft.replace(target)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _require_replaceable(path: Path, kind: FileKind | None, inputs: Inputs) -> None:
    """Raise unless `path` is free, or holds an empty file, an earlier output of this kind or a file of the cache."""
    target = Path(os.path.realpath(path))
    if path.is_dir():
        raise StorageError(f"cannot write {path}: it is a folder, so name a file in it")
    if (path.exists() and not path.is_file()) or target.is_symlink():  # the latter is a loop of links
        raise StorageError(f"cannot write {path}: it is not a regular file, so give another name")
    if not target.exists():
        return
    for role, source in inputs.items():
        with contextlib.suppress(OSError):  # a Hub id, for instance, is no file
            if source is not None and target.samefile(expand_home(source)):
                raise UsageError(f"{path} is {role} itself: give the output another name")
    if target.stat().st_size == 0 or (is_cache_file(path) and (kind is None or kind.cached)):
        return
    if kind is None or not kind.matches(target):
        expected = kind.name if kind else "a file of the cache"
        raise UsageError(f"{path} exists and is not {expected}: give the output another name, or remove that file")


def require_room(draft: Path, size: int) -> None:
    """Raises OSError unless the empty file could grow so large. This is for a writer that cannot fail cleanly."""
    if shutil.disk_usage(draft).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with draft.open("r+b") as file:
        file.truncate(size)  # some file systems limit a file's size
        file.truncate(0)


def sweep_drafts(folder: Path) -> None:
    """Remove the drafts of processes that were killed. A live one holds its draft open and locked."""
    for draft in folder.glob(f".*{_DRAFT}"):
        with contextlib.suppress(OSError):
            status = draft.stat()
            # A writer lets go for an instant: before its first byte and, on Windows, before the rename.
            exposed = status.st_size == 0 or sys.platform == "win32"
            if draft.is_file() and not (exposed and time.time() - status.st_mtime < _GRACE_S):
                with draft.open("r+b") as file:
                    _lock(file.fileno())
                draft.unlink()


def _lock(descriptor: int) -> None:
    """Lock an open file. Raises OSError if another holds it. Windows needs no lock, as it removes no open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def fingerprint(status: os.stat_result) -> list[int]:
    """A value that differs after any write to the file, and after another file takes its name."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
