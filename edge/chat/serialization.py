"""A conversation in a file, with the filled part of its KV cache. docs/state.md describes the format."""

import io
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
_CACHE, _MEDIA, _ACTIVATIONS = "cache/", "media/", "activations"

Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Computed:
    """What the cache was computed with."""

    bundle: str  # its digest
    converted: str | None  # a digest of its source's name, if edge-lm converted it into its own cache folder
    adapter: str | None


@dataclass(frozen=True)
class SavedChat:
    computed: Computed
    messages: list[ChatMessage]
    position: int
    tools: list[ChatMessage]
    snapshot: Snapshot


@dataclass(frozen=True)
class _MediaRecord:
    message: int
    part: int
    token_budget: int | None = None
    sample_rate: int | None = None  # a picture has none


@dataclass(frozen=True)
class _ChatRecord:
    computed: Computed
    messages: list[dict[str, Any]]
    position: int
    tools: list[dict[str, Any]]
    media: list[_MediaRecord]
    spans: list[tuple[bytes, int, bool, int]]  # key, rows, bidirectional, per-layer token
    tokens: list[int | tuple[int, int, int]]  # a slot is its id, its span's index and its row
    long: bool


def _is_chat(path: Path) -> bool:
    """Weights are safetensors too, so the metadata decides."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError:
        return False
    return bool(metadata.get("format") == _FORMAT)


CHAT_FILE = FileKind("a saved chat", _is_chat, private=True)


def write(path: Path, chat: SavedChat, inputs: Inputs) -> None:
    tensors = {_CACHE + name: array for name, array in chat.snapshot.arrays.items()}
    if chat.snapshot.activations is not None:
        tensors[_ACTIVATIONS] = chat.snapshot.activations
    messages, media = _without_media(chat.messages, tensors)
    spans: dict[Span, int] = {}
    tokens = [
        (token.token, spans.setdefault(token.span, len(spans)), token.row) if isinstance(token, Slot) else token
        for token in chat.snapshot.tokens
    ]
    described = [(span.key, span.count, span.bidirectional, span.per_layer_token) for span in spans]
    contents = _ChatRecord(
        chat.computed, messages, chat.position, chat.tools, media, described, tokens, chat.snapshot.long
    )
    try:
        text = msgspec.json.encode(contents).decode()
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"a message holds a value that cannot be saved as JSON: {error}") from error
    header = {"format": _FORMAT, "version": str(FORMAT_VERSION), "chat": text, "crc32": _checksum(text, tensors)}
    with replacing(path, CHAT_FILE, inputs) as draft, draft.open("r+b") as file:
        _write_safetensors(file, header, tensors)


def _write_safetensors(file: BinaryIO, metadata: Mapping[str, str], tensors: Tensors) -> None:
    """The library either copies every tensor or writes a temporary file of its own, which a kill would leave."""
    entries, end = {}, 0
    for name, array in tensors.items():
        start, end, kind = end, end + array.nbytes, f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        entries[name] = {"dtype": kind, "shape": array.shape, "data_offsets": (start, end)}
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
            if (version := int(header["version"])) > FORMAT_VERSION:
                raise SavedChatError(
                    f"{path} has format version {version}, and this edge-lm reads up to {FORMAT_VERSION}: upgrade it"
                )
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        if _checksum(header["chat"], tensors) != header["crc32"]:
            raise ValueError("its checksum is wrong")
        return _chat(msgspec.json.decode(header["chat"], type=_ChatRecord), tensors)
    except OSError as error:
        raise SavedChatError(f"cannot read {path}: {error.strerror or error}") from error
    except (safetensors.SafetensorError, msgspec.MsgspecError, MediaError, LookupError, TypeError, ValueError) as error:
        raise SavedChatError(f"{path} is damaged, or is not a saved chat ({error}): use another copy") from error


def _chat(contents: _ChatRecord, tensors: Tensors) -> SavedChat:
    for index, medium in enumerate(contents.media):
        part, data = contents.messages[medium.message]["content"][medium.part], tensors[f"{_MEDIA}{index}"]
        part[part["type"]] = (
            Audio(data, sample_rate=medium.sample_rate)
            if medium.sample_rate
            else Image(data.tobytes(), token_budget=medium.token_budget)
        )
    spans = [Span(key, count, no_rows, both_ways, token) for key, count, both_ways, token in contents.spans]
    tokens: list[Token] = [
        token if isinstance(token, int) else Slot(token[0], spans[token[1]], token[2]) for token in contents.tokens
    ]
    arrays = {name.removeprefix(_CACHE): array for name, array in tensors.items() if name.startswith(_CACHE)}
    snapshot = Snapshot(tokens, arrays, contents.long, tensors.get(_ACTIVATIONS))
    return SavedChat(contents.computed, contents.messages, contents.position, contents.tools, snapshot)


def _without_media(messages: list[ChatMessage], tensors: Tensors) -> tuple[list[ChatMessage], list[_MediaRecord]]:
    """Adds each picture to `tensors` as a PNG file, and each clip as its samples."""
    plain: list[ChatMessage] = []
    media: list[_MediaRecord] = []
    for place, message in enumerate(messages):
        parts = list(message["content"]) if isinstance(message["content"], list) else []
        for index, part in enumerate(parts):
            medium, name = part[part["type"]], f"{_MEDIA}{len(media)}"
            if isinstance(medium, Image):
                file = io.BytesIO()
                medium._pixels.save(file, "PNG", compress_level=1, icc_profile=None)
                tensors[name] = np.frombuffer(file.getvalue(), np.uint8)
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
