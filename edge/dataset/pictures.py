"""Puts a row's pictures in its messages, as paths or bytes. Nothing is fetched, and no file is opened."""

import base64
import re
import reprlib
from pathlib import Path
from typing import Any

from edge.dataset.messages import Message, Part, decoded_json
from edge.errors import UsageError

_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_MARKER = "<image>"  # a picture's place in a text, in LLaVA's form


def with_pictures(messages: list[Message], column: Any, folder: Path) -> list[Message]:
    """The messages with a source in each picture's part. `column` is the row's images, and `folder` the file's."""
    listed = _listed(column)
    if listed and not _picture_parts(messages):
        messages = _with_places(messages, len(listed))
    parts = _picture_parts(messages)
    places = [part for part in parts if part["image"] is None]
    if len(places) != len(listed):
        cure = 'give one {"type": "image"} part for each'
        raise UsageError(f"the row's images has {len(listed)}, and its messages have places for {len(places)}: {cure}")
    for place, source in zip(places, listed, strict=True):
        place["image"] = source
    for part in parts:
        part["image"] = _source_of(part["image"], folder)
    return messages


def _listed(column: Any) -> list[Any]:
    if isinstance(column, str) and column.startswith('["'):  # a list, in a cell of a table
        column = decoded_json(column, list, "images")
    if isinstance(column, list):
        return column
    return [column] if column else []


def _picture_parts(messages: list[Message]) -> list[Part]:
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    return [part for content in contents for part in content if part["type"] == "image"]


def _with_places(messages: list[Message], count: int) -> list[Message]:
    """Make a place at each marker in the user's texts. With none, the pictures open the first text, as in TRL."""
    placed = [dict(message) for message in messages]
    questions = [message for message in placed if message["role"] == "user"]
    if questions and not any(_MARKER in message["content"] for message in questions):
        questions[0]["content"] = _MARKER * count + questions[0]["content"]
    for message in questions:
        if _MARKER in message["content"]:
            pieces = filter(None, re.split(f"({_MARKER})", message["content"]))
            message["content"] = [_part_for(piece) for piece in pieces]
    return placed


def _part_for(piece: str) -> Part:
    return {"type": "image", "image": None} if piece == _MARKER else {"type": "text", "text": piece}


def _source_of(given: Any, folder: Path) -> Path | bytes:
    source = given.get("url") or given.get("path") if isinstance(given, dict) else given
    if not isinstance(source, str) or not source.strip():
        raise UsageError(f"a picture must be a path or a data URL, not {reprlib.repr(given)}")
    source = source.strip()
    if source.startswith("data:"):
        return _bytes_of(source)
    if _ADDRESS.match(source):
        raise UsageError(f"no picture is fetched, so download {source[:100]} and give its path")
    return folder / source


def _bytes_of(url: str) -> bytes:
    encoded = url.partition(";base64,")[2]
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        data = b""
    if not data:
        raise UsageError("a picture's data URL cannot be read: write it as data:image/png;base64,...")
    return data
