"""Brings a chat's messages into LiteRT-LM's JSON.

Pictures and clips go as they were decoded here. LiteRT-LM's own decoders ignore a photo's rotation and a picture's
transparency, and read few formats, so an app must decode them too.
"""

import base64
import io
from collections.abc import Sequence
from typing import Any

from edge.errors import UsageError
from edge.litert_lm.process import Json
from edge.media.inputs import Audio, Image
from edge.prompt.content import text_of
from edge.runtime import lacking
from edge.templates.chat_template import Message


def start_of_turn(messages: Sequence[Message]) -> int:
    """Where the messages begin that LiteRT-LM takes as one: the tools' results at the end, or else the last."""
    start = len(messages) - 1
    while start and messages[start]["role"] == messages[start - 1]["role"] == "tool":
        start -= 1
    return start


def turn_json(messages: Sequence[Message]) -> Json:
    """One message of the user's, or the results of some calls."""
    first = message_json(messages[0])
    further_parts = [part for message in messages[1:] for part in message_json(message)["content"]]
    return {**first, "content": first["content"] + further_parts}


def message_json(message: Message) -> Json:
    content = message["content"]
    if message["role"] == "tool":
        result = {"type": "tool_response", "name": message.get("name", ""), "response": _response_json(content)}
        return {"role": "tool", "content": [result]}
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    calls = {"tool_calls": message["tool_calls"]} if "tool_calls" in message else {}
    return {"role": message["role"], "content": list(map(_part_json, parts)), **calls}


def _response_json(content: str | Json | list[Json]) -> str | Json:
    """A tool's result, as text or as the mapping that its template reads."""
    if isinstance(content, dict):
        return content
    if isinstance(content, list) and any(part["type"] != "text" for part in content):
        raise lacking("a tool's result that is not text")
    return checked_text(text_of(content))


def _part_json(part: dict[str, Any]) -> Json:
    kind = part["type"]
    if kind == "text":
        return {"type": kind, "text": checked_text(part[kind])}
    if kind == "token_ids":
        raise lacking("token ids in a message")
    data = _png(part[kind]) if kind == "image" else _wav(part[kind])
    return {"type": kind, "blob": base64.b64encode(data).decode()}


def checked_text(text: str) -> str:
    if "\0" in text:
        raise UsageError("LiteRT-LM's interface ends a text at a NUL character: remove it")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"the text is not valid Unicode: it holds {text[error.start]!a}") from error
    return text


def _png(image: Image) -> bytes:
    if image.token_budget is not None:
        raise UsageError("LiteRT-LM takes no token budget for one picture: convert the model with --image-tokens")
    return image._picture.png()


def _wav(audio: Audio) -> bytes:
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, audio.waveform(audio.sample_rate), audio.sample_rate, "FLOAT", format="WAV")
    return file.getvalue()
