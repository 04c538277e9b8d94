"""Turns what the user calls a model (a bundle, a checkpoint folder, a GGUF file or a Hub id) into a bundle on disk.

`convert` and the functions for adapters are the runtime's ways into the converter. Each imports it when called, so that
a warm start never does.
"""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from edge import disk_cache
from edge.bundle.adapter_file import AdapterFile, is_adapter_file
from edge.bundle.metadata import Metadata
from edge.errors import BundleError, CheckpointError, EdgeError, StorageError, UsageError
from edge.resolve import hub
from edge.resolve.converter import converter_digest
from edge.resolve.folders import checkpoint_files, gguf_files
from edge.storage import gguf_names
from edge.storage.files import require_writable, user_path
from edge.storage.hub import refuse_address

__all__ = [
    "Progress",
    "adapt_chat",
    "checkpoint_files",
    "convert",
    "convert_adapter",
    "encode_adapter",
    "is_bundle",
    "is_hub_id",
    "open_adapter",
    "resolve_model",
]

Progress = Callable[[int, int], None]
_Converter = Callable[[str], None]
_Update = Callable[[disk_cache.CacheEntry, _Converter], None]

_LOG = logging.getLogger("edge")
_FORMS = "give a .litertlm or .gguf file, a checkpoint folder or a Hub id (owner/name)"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def resolve_model(model: str | os.PathLike[str], progress: Progress | None = None, lora: str | None = None) -> Path:
    """Return the path of the model's bundle.

    Any other form is converted into the cache, unless it is there and has not changed. With `lora`, that
    conversion has inputs for adapters of its rank.
    """
    convertible = _convertible(model)
    if convertible is None:
        return user_path("model", model)
    source, update = convertible
    rank = None if lora is None else open_adapter(lora).rank
    entry = disk_cache.CacheEntry.of(disk_cache.MODEL, source, f"rank {rank}" if rank else "")

    def convert_into_cache(checkpoint: str) -> None:
        _require_cache(entry)
        convert(checkpoint, entry.path, lora_rank=rank, edge_only=True, progress=progress)

    update(entry, convert_into_cache)
    return entry.path


def is_bundle(model: str | os.PathLike[str]) -> bool:
    """Whether the model needs no conversion. One that is not there is refused, though the Hub is not asked."""
    return _convertible(model) is None


def _convertible(model: str | os.PathLike[str]) -> tuple[str, _Update] | None:
    """The model's source in the cache, and the function that keeps its bundle up to date. A bundle has neither."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise UsageError(f"{model!r} names no model: {_FORMS}")
    path = user_path("model", model)
    if path.is_dir():
        return str(path.resolve()), _update_from_folder
    if path.exists():
        if not gguf_names.is_gguf(path):
            return None
        # A link keeps its name, by which the other parts are found.
        return str(path.parent.resolve() / path.name), _update_from_gguf
    is_named_as_a_file = path.suffix == ".litertlm" or gguf_names.is_gguf(path)
    if gguf_names.on_hub(model) or (is_hub_id(model) and not is_named_as_a_file):
        return str(model), _update_from_hub
    refuse_address(model)
    raise BundleError(f"{model} does not exist: {_FORMS}")


def is_hub_id(name: object) -> bool:
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def _origin(**facts: Any) -> dict[str, Any]:
    """What a bundle is made from. Another converter may convert the same files differently."""
    return {"edge-lm": converter_digest(), **facts}


def _update_from_folder(entry: disk_cache.CacheEntry, convert_into_cache: _Converter) -> None:
    _update_from_files(entry, convert_into_cache, checkpoint_files(Path(entry.source)))


def _update_from_gguf(entry: disk_cache.CacheEntry, convert_into_cache: _Converter) -> None:
    _update_from_files(entry, convert_into_cache, gguf_files(Path(entry.source)))


def _update_from_files(entry: disk_cache.CacheEntry, convert_into_cache: _Converter, files: dict[str, Any]) -> None:
    origin = _origin(files=files)
    if not entry.is_fresh(origin):
        convert_into_cache(entry.source)
        entry.record(origin)


def _update_from_hub(entry: disk_cache.CacheEntry, convert_into_cache: _Converter) -> None:
    """Convert a Hub model unless the cache holds its latest commit. A cached bundle waits only briefly for the Hub."""
    repository = hub.repository_of(entry.source)
    recorded = entry.recorded_origin()
    if not isinstance(recorded, dict):
        recorded = {}
    commit = recorded.get("commit")
    files = recorded.get("files")
    if not entry.is_fresh(_origin(commit=commit, files=files)):
        _require_cache(entry)
        head = hub.head_commit(repository, hub.PATIENT_S, retries=True)
        with _offering_the_earlier_bundle(entry, "edge-lm has changed", is_whole=entry.is_fresh(recorded)):
            _convert_from_hub(entry, convert_into_cache, head)
        return

    head = hub.head_commit(repository, hub.BRIEF_S)
    if head is None:
        if hub.cached_commit(repository, since=entry.path.stat().st_mtime) not in (None, commit):
            _catch_up_with_hub_cache(entry, convert_into_cache, files)
    elif head != commit:
        _catch_up_with_hub(entry, convert_into_cache, files, head)


def _catch_up_with_hub(entry: disk_cache.CacheEntry, convert_into_cache: _Converter, files: Any, head: str) -> None:
    """Handle a bundle of an earlier commit than `head`. It is converted again unless the model's files are the same."""
    if files and files == hub.model_files(entry.source, head):
        with contextlib.suppress(StorageError):  # a cache that cannot be written still holds the right bundle
            entry.record(_origin(commit=head, files=files))
        return
    with _offering_the_earlier_bundle(entry, f"{entry.source} has changed on the Hub"):
        _convert_from_hub(entry, convert_into_cache, head)


@contextlib.contextmanager
def _offering_the_earlier_bundle(entry: disk_cache.CacheEntry, cause: str, is_whole: bool = True) -> Iterator[None]:
    """Add to a conversion's error why it was needed, and where the bundle that it would have replaced is."""
    try:
        yield
    except (CheckpointError, StorageError) as error:
        if not is_whole:
            raise
        raise type(error)(f"{error}. {cause}; to run the earlier model, give {entry.path}") from error


def _catch_up_with_hub_cache(entry: disk_cache.CacheEntry, convert_into_cache: _Converter, files: Any) -> None:
    """Try to convert a later commit that has been downloaded, perhaps only in part, while the Hub does not answer."""
    repository = hub.repository_of(entry.source)
    commit = hub.cached_commit(repository)
    if files and commit and files == hub.cached_model_files(entry.source, commit):
        return
    try:
        if hub.cached_snapshot(repository) is None:
            raise CheckpointError("none of its files has been downloaded")
        _convert_from_hub(entry, convert_into_cache, None)
    except EdgeError as error:
        _LOG.warning("%s runs as it was converted earlier, since its later commit cannot be: %s", entry.source, error)


def _convert_from_hub(entry: disk_cache.CacheEntry, convert_into_cache: _Converter, head: str | None) -> None:
    """Convert, and record the commit. With no `head` the Hub has just failed, so its cache serves if it can."""
    repository = hub.repository_of(entry.source)
    commit = head or hub.cached_commit(repository)
    has_tag = repository != entry.source  # only the converter can tell which file a tag means
    snapshot = None if head or has_tag else hub.cached_snapshot(repository)
    convert_into_cache(str(snapshot or entry.source))
    # The converter asks the Hub too. If that request failed, or met a new push, it took another commit.
    if commit is not None and commit == hub.cached_commit(repository):
        entry.record(_origin(commit=commit, files=hub.cached_model_files(entry.source, commit)))
    else:
        entry.record(_origin(commit=None, files=None))


def _require_cache(entry: disk_cache.CacheEntry) -> None:
    """Raise StorageError if the cache cannot be written, so that this shows before any download."""
    try:
        require_writable(entry.path)
    except StorageError as error:
        cure = "set EDGE_HOME to a folder that can be written, or make a bundle with `edge convert`"
        raise StorageError(f"{error}. To run {entry.source}, {cure}") from error


def convert(*arguments: Any, **options: Any) -> Path:
    """Call `converters.convert`."""
    import converters

    return converters.convert(*arguments, **options)


def convert_adapter(*arguments: Any, **options: Any) -> Path:
    """Call `converters.convert_adapter`."""
    import converters

    return converters.convert_adapter(*arguments, **options)


def encode_adapter(*arguments: Any) -> bytes:
    from converters import adapter

    return adapter.encode_adapter(*arguments)


def adapt_chat(adapter: Any, metadata: Metadata, tokenizer: str, vocabulary_size: int) -> tuple[Metadata, str]:
    if isinstance(adapter, AdapterFile):  # it holds only weights
        return metadata, tokenizer
    from converters import chat

    return chat.adapt_chat(adapter, metadata, tokenizer, vocabulary_size)


def open_adapter(source: str | os.PathLike[str]) -> Any:
    """Open a LoRA adapter. If the Hub's cache holds it whole, it waits for the Hub no longer than a cached model."""
    path = user_path("lora", source)
    if path.is_file() and (path.suffix == ".tflite" or is_adapter_file(path)):
        return AdapterFile(path)
    from converters.sources import lora

    snapshot = hub.cached_snapshot(str(source)) if is_hub_id(source) else None
    if snapshot and hub.head_commit(str(source), hub.BRIEF_S) in (None, snapshot.name):
        with contextlib.suppress(CheckpointError):  # the download below mends it, or says what is wrong
            adapter = lora.Lora(snapshot)
            adapter.require_files()
            adapter.files.name = str(source)
            return adapter
    return lora.Lora(source)
