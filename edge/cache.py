"""What edge-lm keeps on disk and can make again: converted models, packed weights and extracted graphs.

Each file has a note beside it that says what it was made from. A file that does not match its note is made again.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edge.bundle.files import fingerprint, replacing
from edge.bundle.home import cache_in as cache_in
from edge.bundle.home import cache_path
from edge.bundle.home import home as home
from edge.errors import StorageError

MODEL = "litertlm"
WEIGHTS = "xnnpack"
GRAPH = "tflite"


@dataclass(frozen=True)
class Entry:
    """One cached file. `source` is the Hub id, folder or bundle that it comes from."""

    path: Path
    source: str

    @classmethod
    def of(cls, kind: str, source: str, part: str = "") -> "Entry":
        return cls(cache_path(kind, source, part), source)

    @property
    def kind(self) -> str:
        return self.path.suffix[1:]

    def is_fresh(self, origin: Any) -> bool:
        """Whether the file is as it was when `record` was called with an equal `origin`."""
        try:
            return bool(json.loads(self._note.read_bytes()) == self._facts(origin))
        except (OSError, ValueError):
            return False

    def recorded_origin(self) -> Any:
        """What `record` was last called with, or None if the note cannot be read."""
        try:
            return json.loads(self._note.read_bytes())["origin"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def record(self, origin: Any) -> None:
        with replacing(self._note) as draft:
            draft.write_text(json.dumps(self._facts(origin)))

    def remove(self) -> None:
        try:
            self.path.unlink(missing_ok=True)
            self._note.unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(f"cannot remove {self.path}: {error.strerror}") from error

    @property
    def _note(self) -> Path:
        return self.path.with_name(f"{self.path.name}.json")

    def _facts(self, origin: Any) -> dict[str, Any]:
        # A model may be copied to another machine. Nothing checks the other kinds after us, so any change counts.
        status = self.path.stat()
        state = [status.st_size] if self.kind == MODEL else fingerprint(status)
        return {"source": self.source, "origin": origin, "file": state}


def entries() -> Iterator[Entry]:
    for kind in (MODEL, WEIGHTS, GRAPH):
        for note in sorted(home().glob(f"*.{kind}.json")):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                yield Entry(note.with_suffix(""), json.loads(note.read_bytes())["source"])


def remove_orphans() -> None:
    """Remove the packed weights and the graphs of bundles that are gone."""
    for entry in entries():
        with contextlib.suppress(OSError, StorageError):
            if entry.kind != MODEL and not Path(entry.source).exists():
                entry.remove()
