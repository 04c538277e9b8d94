"""Writes a conversation to a file with the filled part of its KV cache, and reads it back.

docs/run/branching-and-saving.md describes the format. The field names of `Computed` and of the records are keys in the
file, so renaming or reordering them changes the format.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import safetensors
from numpy.typing import NDArray

from edge.errors import MediaError, SavedChatError, UsageError
from edge.executor import Slot, Snapshot, Span, Token
from edge.executor.tokens import no_rows
from edge.media.inputs import Audio, Image
from edge.prompt.messages import ChatMessage
from edge.storage.files import FileKind, Inputs, replacing

FORMAT_VERSION = 1
_FORMAT = "edge-lm chat"
_CACHE = "cache/"
_CHECKPOINT = "checkpoint/"
_SAVED_CHECKPOINTS = 2  # the last prompt's end, and one before it for a template that rewrites that end
_MEDIA = "media/"
_ACTIVATIONS = "activations"

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Computed:
    """Identifies the bundle and the adapter that a saved KV cache was computed with."""

    bundle: str  # the bundle's digest
    converted: str | None  # a digest of its source's name, if edge-lm converted it into its own cache folder
    adapter: str | None


@dataclass(frozen=True)
class SavedChat:
    """A conversation as `write` takes it and `read` returns it."""

    computed: Computed
    messages: list[ChatMessage]
    position: int
    tools: list[ChatMessage]
    snapshot: Snapshot


@dataclass(frozen=True)
class _MediaRecord:
    """Says which part of which message a stored picture or clip belongs in."""

    message: int
    part: int
    token_budget: int | None = None
    sample_rate: int | None = None  # a picture has none


@dataclass(frozen=True)
class _ChatRecord:
    """The JSON in the file's header, which holds everything but the tensors."""

    computed: Computed
    messages: list[dict[str, Any]]
    position: int
    tools: list[dict[str, Any]]
    media: list[_MediaRecord]
    spans: list[tuple[bytes, int, bool, int]]  # key, rows, bidirectional, per-layer token
    tokens: list[int | tuple[int, int, int]]  # a slot is its id, its span's index and its row
    long: bool  # `Snapshot.long_rope`


def _is_chat(path: Path) -> bool:
    """Whether a file is a saved chat. Weights are safetensors too, so the metadata decides."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError:
        return False
    return bool(metadata.get("format") == _FORMAT)


CHAT_FILE = FileKind("a saved chat", _is_chat, private=True)


def write(path: Path, chat: SavedChat, inputs: Inputs) -> None:
    """Write a chat to `path`, unless that would replace one of `inputs` or another kind of file."""
    tensors = {_CACHE + name: array for name, array in chat.snapshot.arrays.items()}
    for position in sorted(chat.snapshot.checkpoints)[-_SAVED_CHECKPOINTS:]:
        checkpoint = chat.snapshot.checkpoints[position]
        tensors |= {f"{_CHECKPOINT}{position}/{name}": array for name, array in checkpoint.items()}
    if chat.snapshot.activations is not None:
        tensors[_ACTIVATIONS] = chat.snapshot.activations
    messages, media = _extract_media(chat.messages, tensors)
    span_indices: dict[Span, int] = {}
    tokens: list[int | tuple[int, int, int]] = []
    for token in chat.snapshot.tokens:
        if isinstance(token, Slot):
            span_index = span_indices.setdefault(token.span, len(span_indices))
            tokens.append((token.token, span_index, token.row))
        else:
            tokens.append(token)
    spans = [(span.key, span.count, span.bidirectional, span.per_layer_token) for span in span_indices]
    contents = _ChatRecord(
        chat.computed, messages, chat.position, chat.tools, media, spans, tokens, chat.snapshot.long_rope
    )
    try:
        text = msgspec.json.encode(contents).decode()
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"a message holds a value that cannot be saved as JSON: {error}") from error
    header = {"format": _FORMAT, "version": str(FORMAT_VERSION), "chat": text, "crc32": _checksum(text, tensors)}
    with replacing(path, CHAT_FILE, inputs) as draft, draft.open("r+b") as file:
        _write_safetensors(file, header, tensors)


def _write_safetensors(file: BinaryIO, metadata: Mapping[str, str], tensors: Tensors) -> None:
    """Write the safetensors format straight to a file.

    The safetensors library either copies every tensor or writes a temporary file of its own, which a kill would leave.
    """
    entries = {}
    end = 0
    for name, array in tensors.items():
        start = end
        end = start + array.nbytes
        dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, end)}
    header = msgspec.json.encode({"__metadata__": metadata, **entries})
    file.write(len(header).to_bytes(8, "little") + header)
    for array in tensors.values():
        file.write(_bytes(array))


def _bytes(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def read(path: Path) -> SavedChat:
    if path.is_dir():
        raise SavedChatError(f"cannot read {path}: it is a folder, so name a file in it")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != _FORMAT:
                raise SavedChatError(f"{path} is not a saved chat: give a file that Conversation.save wrote")
            version = int(header["version"])
            if version > FORMAT_VERSION:
                raise SavedChatError(
                    f"{path} has format version {version}, and this edge-lm reads up to {FORMAT_VERSION}: upgrade it"
                )
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        if _checksum(header["chat"], tensors) != header["crc32"]:
            raise ValueError("its checksum is wrong")
        contents = msgspec.json.decode(header["chat"], type=_ChatRecord)
        return _from_record(contents, tensors)
    except OSError as error:
        raise SavedChatError(f"cannot read {path}: {error.strerror or error}") from error
    except (safetensors.SafetensorError, msgspec.MsgspecError, MediaError, LookupError, TypeError, ValueError) as error:
        raise SavedChatError(f"{path} is damaged, or is not a saved chat ({error}): use another copy") from error


def _from_record(contents: _ChatRecord, tensors: Tensors) -> SavedChat:
    for index, medium in enumerate(contents.media):
        part = contents.messages[medium.message]["content"][medium.part]
        data = tensors[f"{_MEDIA}{index}"]
        if medium.sample_rate:
            part[part["type"]] = Audio(data, sample_rate=medium.sample_rate)
        else:
            part[part["type"]] = Image(data.tobytes(), token_budget=medium.token_budget)

    spans = [
        Span(key, count, no_rows, bidirectional, per_layer_token)
        for key, count, bidirectional, per_layer_token in contents.spans
    ]
    tokens: list[Token] = []
    for token in contents.tokens:
        if isinstance(token, int):
            tokens.append(token)
        else:
            token_id, span_index, row = token
            tokens.append(Slot(token_id, spans[span_index], row))
    arrays = {name.removeprefix(_CACHE): array for name, array in tensors.items() if name.startswith(_CACHE)}
    snapshot = Snapshot(tokens, arrays, contents.long, tensors.get(_ACTIVATIONS), _checkpoints(tensors))
    return SavedChat(contents.computed, contents.messages, contents.position, contents.tools, snapshot)


def _checkpoints(tensors: Tensors) -> dict[int, Tensors]:
    checkpoints: dict[int, Tensors] = {}
    for key, array in tensors.items():
        if key.startswith(_CHECKPOINT):
            position, name = key.removeprefix(_CHECKPOINT).split("/", 1)
            checkpoints.setdefault(int(position), {})[name] = array
    return checkpoints


def _extract_media(messages: list[ChatMessage], tensors: Tensors) -> tuple[list[ChatMessage], list[_MediaRecord]]:
    """Return the messages without their media, and a record of where each belongs.

    Each picture is added to `tensors` as a PNG file or, if it is large, as the file that it came from. Each clip is
    added as its samples.
    """
    plain: list[ChatMessage] = []
    media: list[_MediaRecord] = []
    for place, message in enumerate(messages):
        parts = list(message["content"]) if isinstance(message["content"], list) else []
        for index, part in enumerate(parts):
            medium = part[part["type"]]
            name = f"{_MEDIA}{len(media)}"
            if isinstance(medium, Image):
                picture = medium._picture
                tensors[name] = np.frombuffer(picture.file or picture.png(), np.uint8)
                media.append(_MediaRecord(place, index, token_budget=medium.token_budget))
            elif isinstance(medium, Audio):
                tensors[name] = medium.waveform(medium.sample_rate)
                media.append(_MediaRecord(place, index, sample_rate=medium.sample_rate))
            else:
                continue
            parts[index] = {"type": part["type"]}
        plain.append({**message, "content": parts or message["content"]})
    return plain, media


def _checksum(text: str, tensors: Mapping[str, NDArray[Any]]) -> str:
    total = zlib.crc32(text.encode())
    for name, array in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{array.dtype.name}{array.shape}".encode(), total)
        total = zlib.crc32(_bytes(array), total)
    return f"{total:08x}"
