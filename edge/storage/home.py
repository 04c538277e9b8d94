"""Where the disk cache lies and what its files are called. Both `files` and `edge.disk_cache` need to know."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import platformdirs

from edge.errors import UsageError

_SCRATCH: ContextVar[str | None] = ContextVar("scratch", default=None)
_CACHE_NAME = re.compile(r"[\w-]+-[0-9a-f]{12}\.\w+(\.json)?")


def home() -> Path:
    """The cache's folder."""
    folder = _SCRATCH.get() or os.environ.get("EDGE_HOME") or _default_home()
    try:
        return Path(folder).expanduser().absolute()
    except RuntimeError as error:
        raise UsageError(f"cannot find the home folder in {folder}: write the path out in full") from error


def make_home() -> None:
    """Create the folder for its owner alone. One that the user made and named in EDGE_HOME keeps its mode."""
    folder = home()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder == _default_home():
        with contextlib.suppress(OSError):
            folder.chmod(folder.stat().st_mode & 0o700)


def _default_home() -> Path:
    return Path(platformdirs.user_cache_dir("edge-lm"))


@contextlib.contextmanager
def cache_in(folder: str) -> Iterator[None]:
    """Make `folder` this thread's cache inside the block.

    This is for a bundle that is run and then thrown away, so that its packed weights go with the folder.
    """
    token = _SCRATCH.set(folder)
    try:
        yield
    finally:
        _SCRATCH.reset(token)


def cache_path(kind: str, source: str, part: str) -> Path:
    """The path of a cached file: a readable name, a digest, and `kind` as the suffix.

    The digest tells apart sources that differ only in case. The name has no dot, so it is never a device's on Windows.
    """
    name = "-".join(re.findall(r"\w+", Path(source).name, re.ASCII))[:40] or "model"
    digest = hashlib.sha256(os.fsencode(f"{source}\0{part}")).hexdigest()[:12]
    return home() / f"{name}-{digest}.{kind}"


def is_cache_file(path: Path) -> bool:
    """Whether a path belongs to the cache. Its name counts too, as EDGE_HOME may also hold the user's own files."""
    return _CACHE_NAME.fullmatch(path.name) is not None and path.parent == home()
