"""From what the user calls a model to a bundle on disk."""

import importlib.metadata
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edge import cache
from edge.bundle.files import fingerprint, require_writable, user_path
from edge.errors import BundleError, CheckpointError, StorageError, UsageError

Progress = Callable[[int, int], None]

_READ = (".json", ".jinja", ".safetensors", ".pt")
_FORMS = "give a .litertlm file, a checkpoint folder or a Hub id (owner/name)"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate(model: str | os.PathLike[str], progress: Progress | None = None, lora: str | None = None) -> Path:
    """A bundle is itself. A checkpoint folder or a Hub id is converted into the cache, unless it is there already.

    With `lora`, that conversion has inputs for adapters of its rank.
    """
    if not isinstance(model, str | os.PathLike) or model == "":
        raise UsageError(f"{model!r} names no model: {_FORMS}")
    path = user_path("model", model)
    if path.is_dir():
        source = str(path.resolve())
        files = checkpoint_files(path)
    elif path.exists():
        return path
    elif isinstance(model, str) and _HUB_ID.fullmatch(model) and path.suffix != ".litertlm":
        source, files = model, {}
    else:
        raise BundleError(f"{model} does not exist: {_FORMS}")
    rank = None if lora is None else open_adapter(lora).rank
    entry = cache.Entry.of(cache.MODEL, source, f"rank {rank}" if rank else "")
    origin = {"edge-lm": importlib.metadata.version("edge-lm"), "files": files}
    if not entry.is_fresh(origin):
        _require_cache(entry)
        convert(source, entry.path, lora_rank=rank, progress=progress)
        entry.record(origin)
    return entry.path


def _require_cache(entry: cache.Entry) -> None:
    """Before any download."""
    try:
        require_writable(entry.path)
    except StorageError as error:
        cure = "set EDGE_HOME to a folder that can be written, or make a bundle with `edge convert`"
        raise StorageError(f"{error}. To run {entry.source}, {cure}") from error


def convert(*arguments: Any, **options: Any) -> Path:
    """This and `open_adapter` are the runtime's ways into the converter, which a warm start never imports."""
    import converters

    return converters.convert(*arguments, **options)


def open_adapter(source: str | os.PathLike[str]) -> Any:
    from converters import lora

    return lora.Lora(source)


def checkpoint_files(folder: Path) -> dict[str, Any]:
    """What changes when the folder's model does."""
    try:
        files = (path for path in sorted(folder.iterdir()) if path.suffix in _READ)
        return {file.name: fingerprint(file.stat()) for file in files if file.is_file()}
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from error
