"""What edge-lm keeps on disk and can make again: converted models, packed weights and extracted graphs.

Each file has a note beside it that says what it was made from. A file that does not match its note is made again.
A note with no file records that a bundle matched its checksums.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge.errors import BundleError, StorageError
from edge.storage.files import fingerprint, replacing
from edge.storage.home import cache_in as cache_in
from edge.storage.home import cache_path, make_home
from edge.storage.home import home as home

if TYPE_CHECKING:
    from edge.bundle.container import Bundle

MODEL = "litertlm"
WEIGHTS = "xnnpack"
GRAPH = "tflite"
VERIFIED = "verified"

FILE_KINDS = (MODEL, WEIGHTS, GRAPH)
ALL_KINDS = (*FILE_KINDS, VERIFIED)

_unwritten_notes: dict[Path, list[int]] = {}  # the VERIFIED notes that the cache could not take, with their origins


@dataclass(frozen=True)
class CacheEntry:
    """One cached file. `source` is the Hub id, folder or bundle that it comes from."""

    path: Path
    source: str

    @classmethod
    def of(cls, kind: str, source: str, part: str = "") -> "CacheEntry":
        return cls(cache_path(kind, source, part), source)

    @property
    def kind(self) -> str:
        return self.path.suffix[1:]

    def is_fresh(self, origin: Any) -> bool:
        """Whether the file is as it was when `record` was called with an equal `origin`."""
        try:
            if json.loads(self._note.read_bytes()) != self._note_contents(origin):
                return False
            if self.kind == MODEL:
                from edge.bundle.container import Bundle

                verify_once(Bundle(self.path))
        except (OSError, ValueError, BundleError):
            return False
        return True

    def recorded_origin(self) -> Any:
        """What `record` was last called with, or None if the note cannot be read."""
        try:
            return json.loads(self._note.read_bytes())["origin"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def record(self, origin: Any) -> None:
        """Write the file's note. `origin` is any JSON value that says what the file was made from."""
        with replacing(self._note) as draft:
            draft.write_text(json.dumps(self._note_contents(origin)))

    def remove(self) -> None:
        try:
            self.path.unlink(missing_ok=True)
            self._note.unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(f"cannot remove {self.path}: {error.strerror}") from error

    @property
    def _note(self) -> Path:
        return self.path.with_name(f"{self.path.name}.json")

    def _note_contents(self, origin: Any) -> dict[str, Any]:
        if self.kind == VERIFIED:
            state = None
        elif self.kind == MODEL:  # it may be copied to another machine, and has checksums of its own
            state = [self.path.stat().st_size]
        else:  # nothing checks the other kinds after us, so any change counts
            state = fingerprint(self.path.stat())
        return {"source": self.source, "origin": origin, "file": state}


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Wait until no other thread or process is in such a block for this cache. Not every system can lock a folder."""
    with contextlib.ExitStack() as cleanup:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                make_home()
                folder = os.open(home(), os.O_RDONLY)
                cleanup.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def verify_once(bundle: "Bundle") -> None:
    """Raise BundleError if the bundle is damaged. It is read only if it is new, or has changed since it last passed."""
    if not bundle.has_checksums:
        return
    entry = CacheEntry.of(VERIFIED, str(bundle.path.resolve()))
    if entry.is_fresh(bundle.fingerprint) or _unwritten_notes.get(entry.path) == bundle.fingerprint:
        return
    bundle.verify()
    try:
        remove_orphans()
        entry.record(bundle.fingerprint)
    except StorageError:
        _unwritten_notes[entry.path] = bundle.fingerprint


def entries(kinds: Sequence[str] = FILE_KINDS) -> Iterator[CacheEntry]:
    """Yield the cache's entries of these kinds, skipping those whose notes cannot be read."""
    for kind in kinds:
        for note in sorted(home().glob(f"*.{kind}.json")):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                yield CacheEntry(note.with_suffix(""), json.loads(note.read_bytes())["source"])


def remove_orphans() -> None:
    """Remove the packed weights, the graphs and the notes of bundles that are gone."""
    for entry in entries(ALL_KINDS):
        with contextlib.suppress(OSError, StorageError):
            if entry.kind != MODEL and not Path(entry.source).exists():
                entry.remove()
