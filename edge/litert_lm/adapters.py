"""The adapters' files that an engine gives LiteRT-LM."""

import contextlib
import functools
import os
import tempfile
import threading
import weakref
from pathlib import Path

from edge.bundle import adapter_file, adapter_inputs
from edge.bundle.container import Bundle
from edge.decoding.options import STRENGTH
from edge.errors import StorageError
from edge.lora import KEPT, AdapterKey, AdapterReader, AdapterSource

# LiteRT-LM loads the adapter again for each chat, and holds its memory and its file open until the engine closes.
_MOST_LEAKED_BYTES = 256 << 20
_MOST_LOADS = 100  # macOS lets a process open 256 files
_FEWEST_LOADS = 8


class WrittenAdapter:
    """A file in the engine's own folder, which is removed when nothing refers to this."""

    def __init__(self, folder: str, data: bytes) -> None:
        try:
            descriptor, self.path = tempfile.mkstemp(".tflite", dir=folder)
            weakref.finalize(self, _remove, self.path)
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
        except OSError as error:
            raise StorageError(f"cannot write an adapter to {folder}: {error.strerror}") from error


class AdapterFiles:
    """Keeps the files of the adapters that were used last.

    Even a file that `edge adapter` wrote is checked and written again, as one bad adapter breaks LiteRT-LM's engine.
    """

    def __init__(self, bundle: Bundle, folder: str, reader: AdapterReader) -> None:
        rank = adapter_inputs.read_rank(bundle)
        # A chat that named no file would get the adapter of the chat before it.
        self.base = WrittenAdapter(folder, adapter_file.encode({}, rank)) if rank else None
        self.loads_per_worker = _loads_per_worker(bundle, rank) if rank else None
        self._reader = reader
        self._write = functools.lru_cache(KEPT)(functools.partial(_write, bundle, folder, reader))
        self._lock = threading.Lock()

    def get(self, source: AdapterSource | None, scale: float) -> WrittenAdapter | None:
        """The file that a chat must name. Only a bundle that takes no adapter needs none."""
        scale = STRENGTH("lora_scale", scale)
        if source is None:
            return self.base
        key = AdapterKey.of(source, self._reader)
        with self._lock:  # so that two threads do not both write it
            written = self._write(key, scale)
        return written if scale else self.base


def _write(bundle: Bundle, folder: str, reader: AdapterReader, key: AdapterKey, scale: float) -> WrittenAdapter:
    data = reader.encode(bundle, reader.open(key.source), os.fspath(key.source), scale)
    return WrittenAdapter(folder, data)


def _loads_per_worker(bundle: Bundle, rank: int) -> int:
    """How many chats a worker may open before another takes its place."""
    shapes = adapter_inputs.module_shapes(bundle)
    widths = sum(sum(shape) for module, shape in shapes.items() if adapter_inputs.has_names(module))
    bytes_per_load = 4 * rank * widths
    return max(_FEWEST_LOADS, min(_MOST_LOADS, _MOST_LEAKED_BYTES // bytes_per_load))


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):  # the folder goes with the engine
        Path(path).unlink()
