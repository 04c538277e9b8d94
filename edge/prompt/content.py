"""Brings a message's content into the form that the history keeps: a string, or a list of typed parts."""

import itertools
import numbers
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from edge.errors import UsageError
from edge.media.inputs import Audio, Image

Item = str | int | Image | Audio
Content = str | Image | Audio | Iterable[Any]


def items_of(content: Any) -> list[Item]:
    """The texts, token ids, pictures and clips of a prompt, which may also be given as typed parts."""
    single = isinstance(content, str | bytes | Mapping) or not isinstance(content, Iterable)
    if single and isinstance(content, numbers.Number):
        raise UsageError(f"a prompt is text or a list, not {type(content).__name__}: put a token id in a list")
    parts = [content] if single else content
    return [item for part in parts for item in _items(part)]


def _items(part: Any) -> list[Item]:
    if isinstance(part, str | Image | Audio):
        return [part]
    if isinstance(part, numbers.Integral) and not isinstance(part, bool):
        return [int(part)]
    if isinstance(part, Mapping) and isinstance(kind := part.get("type"), str):
        value = part.get(kind, part.get("path"))
        if kind == "text" and isinstance(value, str):
            return [value]
        if kind == "token_ids" and isinstance(value, list) and all(type(token) is int for token in value):
            return list(value)
        if kind in ("image", "audio") and value is not None:
            if isinstance(value, Image | Audio):
                return [value]
            return [Image(value) if kind == "image" else Audio(value)]
        raise UsageError(f"a part of type {kind!r} cannot be read: give text, token_ids, image or audio under that key")
    pillow = sys.modules.get("PIL.Image")  # nobody can have a PIL image before it is imported
    if pillow and isinstance(part, pillow.Image):
        return [Image(part)]
    raise UsageError(f"a prompt holds text, token ids, edge.Image and edge.Audio, not {type(part).__name__}")


def normalise_content(content: Any) -> str | list[dict[str, Any]]:
    """Convert content to typed parts, joining adjacent texts and token ids. Text alone becomes a string."""
    parts: list[dict[str, Any]] = []
    for kind, group in itertools.groupby(items_of(content), _kind):
        items: list[Any] = list(group)
        if kind == "text":
            parts.append({"type": kind, kind: "".join(items)})
        elif kind == "token_ids":
            parts.append({"type": kind, kind: items})
        else:
            parts += [{"type": kind, kind: item} for item in items]
    if all(part["type"] == "text" for part in parts):
        return text_of(parts)
    return parts


def _kind(item: Item) -> str:
    if isinstance(item, str):
        return "text"
    if isinstance(item, int):
        return "token_ids"
    return "image" if isinstance(item, Image) else "audio"


def text_of(content: str | list[dict[str, Any]]) -> str:
    """The text of a message's content, without its media and token ids."""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)
